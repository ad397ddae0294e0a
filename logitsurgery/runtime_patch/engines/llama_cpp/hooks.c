/* Rewrites each hooked function's entry in its library's symbol table, so that `dlsym` and the loader find the hook
 * from now on. Global offset table entries that the loader has already resolved are rewritten too.
 */
#define _GNU_SOURCE
#include "hooks.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_HOOKS = 16 };

typedef struct {
    const Hook *hooks;
    size_t count;
    Elf64_Sym *symbols[MOST_HOOKS];
} Hooks;

static uintptr_t page_of(uintptr_t address) { return address & -(uintptr_t)getpagesize(); }

/* The protection of the page that holds an address, or -1 if the address is not this object's. */
static int protection_at(const struct dl_phdr_info *object, uintptr_t address) {
    int protection = -1;
    for (const Elf64_Phdr *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
        uintptr_t start = object->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
        if (segment->p_type == PT_GNU_RELRO && address >= page_of(start) && address < page_of(end)) return PROT_READ;
        if (segment->p_type == PT_LOAD && address >= start && address < end)
            protection =
                PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) | (segment->p_flags & PF_X ? PROT_EXEC : 0);
    }
    return protection;
}

/* Overwrites a word, even on a read-only page. Does nothing if the word lies outside `object`. */
static bool write_word(const struct dl_phdr_info *object, uintptr_t *word, uintptr_t value) {
    int protection = protection_at(object, (uintptr_t)word);
    void *page = (void *)page_of((uintptr_t)word);
    if (protection < 0) return true;
    if (mprotect(page, getpagesize(), protection | PROT_WRITE)) return false;
    *word = value;
    return !mprotect(page, getpagesize(), protection);
}

/* glibc has already added the base to the addresses of a dynamic section, and musl has not. */
static bool rewrite_table(const struct dl_phdr_info *object, uintptr_t table, size_t bytes, const Hooks *hooks) {
    const Elf64_Rela *relocations = (const void *)(table + (table < object->dlpi_addr ? object->dlpi_addr : 0));
    for (size_t at = 0; at < bytes / sizeof *relocations; at++) {
        uintptr_t *entry = (uintptr_t *)(object->dlpi_addr + relocations[at].r_offset);
        if (!ELF64_R_SYM(relocations[at].r_info) || (uintptr_t)entry % sizeof *entry) continue;
        for (const Hook *hook = hooks->hooks; hook < hooks->hooks + hooks->count; hook++)
            if (hook->original && *entry == (uintptr_t)hook->original &&
                !write_word(object, entry, (uintptr_t)hook->function))
                return false;
    }
    return true;
}

/* Returns 0 to go on to the next object. */
static int rewrite_object(struct dl_phdr_info *object, size_t size, void *argument) {
    const Hooks *hooks = argument;
    for (size_t one = 0; one < hooks->count; one++) {
        uintptr_t offset = (uintptr_t)hooks->hooks[one].function - object->dlpi_addr;
        if (hooks->symbols[one] && !write_word(object, &hooks->symbols[one]->st_value, offset)) return 1;
    }
    uintptr_t tags[DT_NUM] = {0};
    for (const Elf64_Phdr *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
        if (segment->p_type != PT_DYNAMIC) continue;
        for (const Elf64_Dyn *entry = (const void *)(object->dlpi_addr + segment->p_vaddr); entry->d_tag; entry++)
            if (entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_val;
    }
    return !rewrite_table(object, tags[DT_RELA], tags[DT_RELASZ], hooks) ||
           !rewrite_table(object, tags[DT_JMPREL], tags[DT_PLTRELSZ], hooks);
}

/* A linker may fold equal functions into one, which then has several names. */
static Elf64_Sym *symbol_of(const Hook *hook) {
    Dl_info place;
    void *symbol = NULL;
    return dladdr1(hook->original, &place, &symbol, RTLD_DL_SYMENT) && place.dli_sname &&
                   !strcmp(place.dli_sname, hook->name)
               ? symbol
               : NULL;
}

bool install_hooks(const Hook *hooks, size_t count) {
    Hooks all = {hooks, count};
    for (size_t one = 0; one < count; one++)
        if (hooks[one].original && !(all.symbols[one] = symbol_of(hooks + one))) return false;
    return !dl_iterate_phdr(rewrite_object, &all);
}
