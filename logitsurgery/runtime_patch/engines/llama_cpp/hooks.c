/* Rewrites the entries of each object's global offset table, through which it calls functions by name. */
#define _GNU_SOURCE
#include "hooks.h"

#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    const Hook *hooks;
    size_t count;
} Hooks;

typedef struct {
    uintptr_t base;
    uintptr_t read_only_start, read_only_end; /* The pages that the loader has protected after relocating them. */
    uintptr_t tags[DT_NUM];                   /* The dynamic section, by tag. */
} Object;

static uintptr_t page_of(uintptr_t address) { return address & -(uintptr_t)getpagesize(); }

/* glibc has already added the base to the addresses of a dynamic section, and musl has not. */
static const void *address_of(const Object *object, int tag) {
    return (const void *)(object->tags[tag] + (object->tags[tag] < object->base ? object->base : 0));
}

static bool write_entry(const Object *object, uintptr_t entry, void *function) {
    void *page = (void *)page_of(entry);
    bool is_read_only = entry >= object->read_only_start && entry < object->read_only_end;
    if (is_read_only && mprotect(page, getpagesize(), PROT_READ | PROT_WRITE)) return false;
    *(void **)entry = function;
    return !is_read_only || !mprotect(page, getpagesize(), PROT_READ);
}

static bool rewrite_table(const Object *object, int table_tag, int size_tag, const Hooks *hooks) {
    const Elf64_Rela *relocations = address_of(object, table_tag);
    const Elf64_Sym *symbols = address_of(object, DT_SYMTAB);
    const char *names = address_of(object, DT_STRTAB);
    for (size_t at = 0; at < object->tags[size_tag] / sizeof *relocations; at++) {
        uint64_t type = ELF64_R_TYPE(relocations[at].r_info), symbol = ELF64_R_SYM(relocations[at].r_info);
        if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT && type != R_X86_64_64) continue;
        for (const Hook *hook = hooks->hooks; hook < hooks->hooks + hooks->count; hook++) {
            if (strcmp(names + symbols[symbol].st_name, hook->name)) continue;
            if (!write_entry(object, object->base + relocations[at].r_offset, hook->function)) return false;
        }
    }
    return true;
}

/* Returns 0 to go on to the next object. */
static int rewrite_object(struct dl_phdr_info *loaded, size_t size, void *hooks) {
    Object object = {.base = loaded->dlpi_addr};
    for (const Elf64_Phdr *segment = loaded->dlpi_phdr; segment < loaded->dlpi_phdr + loaded->dlpi_phnum; segment++) {
        uintptr_t start = object.base + segment->p_vaddr;
        if (segment->p_type == PT_GNU_RELRO) {
            object.read_only_start = page_of(start);
            object.read_only_end = page_of(start + segment->p_memsz);
        }
        if (segment->p_type != PT_DYNAMIC) continue;
        for (const Elf64_Dyn *entry = (const Elf64_Dyn *)start; entry->d_tag != DT_NULL; entry++)
            if (entry->d_tag < DT_NUM) object.tags[entry->d_tag] = entry->d_un.d_val;
    }
    return !rewrite_table(&object, DT_RELA, DT_RELASZ, hooks) || !rewrite_table(&object, DT_JMPREL, DT_PLTRELSZ, hooks);
}

bool install_hooks(const Hook *hooks, size_t count) { return !dl_iterate_phdr(rewrite_object, &(Hooks){hooks, count}); }
