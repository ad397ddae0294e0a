/* Decides whether this process is a program and a release of llama.cpp whose readers of logits are all known. */
#define _GNU_SOURCE
#include "contract.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "counts.h"

/* These link to llama.cpp when they start, and reach logits only through the functions that load.c hooks. */
static const char *const PROGRAMS[] = {"llama-server", "llama-cli", "llama-completion", "llama"};
/* Releases of ggml, as 1000 * major + minor. llama.cpp b9222 has 0.12, and llama.cpp 1.0 has 1.0. */
enum { OLDEST = 12, NEWEST = 1000 };
enum { OBJECT_HEADER_BYTES = 32 }; /* `ggml_tensor_overhead` is this and the size of a tensor. */

Api api;

static const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool is_known_program(const char *name) {
    for (size_t one = 0; one < sizeof PROGRAMS / sizeof *PROGRAMS; one++)
        if (!strcmp(name, PROGRAMS[one])) return true;
    return false;
}

/* A function that another preloaded library has replaced counts as missing, since that library may read any logit. */
static bool find(const char *name, void *member) {
    Dl_info place;
    void *function = dlsym(RTLD_DEFAULT, name);
    memcpy(member, &function, sizeof function);
    if (function && dladdr(function, &place)) {
        const char *library = file_name(place.dli_fname);
        if (!strncmp(library, "libllama", 8) || !strncmp(library, "libggml", 7)) return true;
    }
    log_line("llama.cpp runs as stock, because %s is not in its shared libraries, or another library replaces it.",
             name);
    return false;
}

static bool is_known_release(void) {
    const char *(*version)(void);
    int major, minor;
    if (!find("ggml_version", &version)) return false;
    if (sscanf(version(), "%d.%d", &major, &minor) == 2 && 1000 * major + minor >= OLDEST &&
        1000 * major + minor <= NEWEST)
        return true;
    log_line("llama.cpp runs as stock, because its ggml is %s. This logitsurgery knows %d.%d to %d.%d.", version(),
             OLDEST / 1000, OLDEST % 1000, NEWEST / 1000, NEWEST % 1000);
    return false;
}

bool check_contract(void) {
    char path[PATH_MAX] = "";
    if (readlink("/proc/self/exe", path, sizeof path - 1) < 0) return false;
    if (!is_known_program(file_name(path))) {
        if (dlsym(RTLD_DEFAULT, "llama_get_logits_ith"))
            log_line("%s runs as stock, because it is not a program whose readers of logits are known.",
                     file_name(path));
        return false;
    }
    /* Other projects have a program named llama too. */
    if (!strcmp(file_name(path), "llama") && !dlsym(RTLD_DEFAULT, "llama_get_logits_ith")) return false;
    if (!is_known_release()) return false;
#define FIND(result, name, ...) if (!find(#name, &api.name)) return false;
    FUNCTIONS(FIND)
    if (!find(COMMON_SAMPLER_SAMPLE, &api.common_sampler_sample)) return false;
    if (dlsym(RTLD_DEFAULT, "llama_process") && !find("llama_process", &api.llama_process)) return false;
    if (api.ggml_tensor_overhead() == OBJECT_HEADER_BYTES + sizeof(Tensor)) return true;
    log_line("llama.cpp runs as stock, because its tensors have another layout.");
    return false;
}

const TypeTraits *traits_of(void *backend, int32_t type) {
    /* A release may hold one CPU library for each processor, and load it privately. Any of its functions leads to it.
     */
    void *registry = api.ggml_backend_dev_backend_reg(api.ggml_backend_get_device(backend));
    Dl_info place;
    if (!dladdr(api.ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads"), &place)) return NULL;
    void *library = dlopen(place.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    if (!library) return NULL;
    const TypeTraits *(*get_traits)(int32_t) = dlsym(library, "ggml_get_type_traits_cpu");
    dlclose(library);
    return get_traits ? get_traits(type) : NULL;
}
