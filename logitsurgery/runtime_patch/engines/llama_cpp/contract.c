/* Checks that this process is a known llama.cpp program and release, so that every reader of logits is hooked. */
#define _GNU_SOURCE
#include "contract.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "counts.h"

/* These programs link to llama.cpp at startup, and read logits only through the functions that rescue.c hooks. */
static const char *const PROGRAMS[] = {"llama-server", "llama-cli", "llama-completion"};
/* The tested releases of ggml, as 1000 * major + minor. llama.cpp b9222 has 0.12, and llama.cpp 1.0 has 1.0. */
enum { OLDEST = 12, NEWEST = 1000 };
enum { OBJECT_HEADER_BYTES = 32 }; /* `ggml_tensor_overhead` is this header plus the size of a tensor. */

Api api;

static const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

const char *program_name(void) {
    static char path[PATH_MAX];
    return readlink("/proc/self/exe", path, sizeof path - 1) < 0 ? "" : file_name(path);
}

bool is_known_program(void) {
    const char *name = program_name();
    bool has_llama_cpp = dlsym(RTLD_DEFAULT, "llama_get_logits_ith");
    if (!strcmp(name, "llama")) return has_llama_cpp; /* Other projects have a program of this name too. */
    for (size_t one = 0; one < sizeof PROGRAMS / sizeof *PROGRAMS; one++)
        if (!strcmp(name, PROGRAMS[one])) return true;
    if (has_llama_cpp)
        log_line("%s runs as stock, because it is not a program whose readers of logits are known.", name);
    return false;
}

/* A function that another preloaded library has replaced counts as missing, since that library may read any logit. */
static bool find(void *library, const char *name, void *member) {
    Dl_info place;
    void *function = dlsym(library, name);
    memcpy(member, &function, sizeof function);
    if (function && dladdr(function, &place)) {
        const char *owner = file_name(place.dli_fname);
        if (!strncmp(owner, "libllama", 8) || !strncmp(owner, "libggml", 7)) return true;
    }
    log_line("llama.cpp runs as stock, because %s is not in its shared libraries, or another library replaces it.",
             name);
    return false;
}

static uintptr_t libllama_start, libllama_end;

static int measure_libllama(struct dl_phdr_info *object, size_t size, void *function) {
    uintptr_t end = object->dlpi_addr;
    for (const Elf64_Phdr *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++)
        if (segment->p_type == PT_LOAD) end = object->dlpi_addr + segment->p_vaddr + segment->p_memsz;
    if ((uintptr_t)function < object->dlpi_addr || (uintptr_t)function >= end) return 0;
    libllama_start = object->dlpi_addr, libllama_end = end;
    return 1;
}

bool is_in_libllama(const void *address) {
    return (uintptr_t)address >= libllama_start && (uintptr_t)address < libllama_end;
}

static bool has_known_layouts(void) {
    return api.ggml_tensor_overhead() == OBJECT_HEADER_BYTES + sizeof(Tensor) &&
           api.ggml_get_type_traits(TYPE_F16)->to_float == api.ggml_fp16_to_fp32_row &&
           !strcmp(api.ggml_type_name(TYPE_Q8_K), "q8_K");
}

bool check_contract(void *library, bool *is_tested_release) {
    const char *(*version)(void);
    int major = 0, minor = 0;
    if (!find(library, "ggml_version", &version)) return false;
    sscanf(version(), "%d.%d", &major, &minor);
    if (1000 * major + minor < OLDEST) {
        log_line("llama.cpp runs as stock, because its ggml is %s, which is older than %d.%d.", version(),
                 OLDEST / 1000, OLDEST % 1000);
        return false;
    }
#define FIND(result, name, ...) if (!find(library, #name, &api.name)) return false;
    FUNCTIONS(FIND)
    if (library == RTLD_DEFAULT && !find(library, COMMON_SAMPLER_SAMPLE, &api.common_sampler_sample)) return false;
    if (dlsym(library, "llama_process") && !find(library, "llama_process", &api.llama_process)) return false;
    if (!has_known_layouts()) {
        log_line("llama.cpp runs as stock, because its tensors have another layout.");
        return false;
    }
    dl_iterate_phdr(measure_libllama, api.llama_sampler_apply);
    *is_tested_release = 1000 * major + minor <= NEWEST;
    if (!*is_tested_release)
        log_line("ggml %s is newer than those tested, so rescue is on probation: it is held to stock's path.",
                 version());
    return true;
}

const CpuTraits *traits_of(void *backend, int32_t type) {
    /* A release may ship one CPU library per processor type, and load that library privately. `dladdr` on any of the
     * library's functions gives its path.
     */
    void *registry = api.ggml_backend_dev_backend_reg(api.ggml_backend_get_device(backend));
    Dl_info place;
    if (!dladdr(api.ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads"), &place)) return NULL;
    void *library = dlopen(place.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    if (!library) return NULL;
    const CpuTraits *(*get_traits)(int32_t) = dlsym(library, "ggml_get_type_traits_cpu");
    dlclose(library);
    return get_traits ? get_traits(type) : NULL;
}
