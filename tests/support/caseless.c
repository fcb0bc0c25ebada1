/* Preloaded, this makes the disk below $CASELESS ignore letter case and preserve it, as APFS does.
 * Each function that takes a path is given the spelling that its folders list. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LONGEST 8192
#define HERE -100 /* AT_FDCWD. Its header would declare `open` with other types. */
#define NEXT(name) ((long (*)(long, ...))dlsym(RTLD_NEXT, #name))

static void respell_name(const char *folder, char *name) {
    DIR *listing = (DIR *)NEXT(opendir)((long)folder);
    for (struct dirent *each; listing && (each = readdir(listing));)
        if (!strcasecmp(each->d_name, name)) strcpy(name, each->d_name);
    if (listing) closedir(listing);
}

static char *respelled(int start, const char *path, char *found) {
    const char *top = getenv("CASELESS");
    char folder[LONGEST] = "";
    int error = errno;
    if (!top || !path || !*path || strlen(path) >= LONGEST / 2) return (char *)path;
    if (*path != '/' && (start != HERE || !getcwd(folder, LONGEST / 2))) return (char *)path;
    strcpy(found, path);
    for (char *name = found, *end; name; name = end ? end + 1 : NULL) {
        if ((end = strchr(name, '/'))) *end = 0;
        if (!strncmp(folder, top, strlen(top))) respell_name(folder, name);
        if (*name) strcat(strcat(folder, "/"), name);
        if (end) *end = '/';
    }
    errno = error;
    return found;
}

/* The arguments that are no paths pass through as machine words. */
#define WRAP(name, ...) \
    long wrapped_##name(long, long, long, long, long) __asm__(#name); \
    long wrapped_##name(long a, long b, long c, long d, long e) { \
        char one[LONGEST], two[LONGEST]; \
        __VA_ARGS__; \
        return NEXT(name)(a, b, c, d, e); \
    }
#define PATH(start, path, found) path = (long)respelled(start, (char *)path, found)
#define FIRST(name) WRAP(name, PATH(HERE, a, one))
#define SECOND(name) WRAP(name, PATH(HERE, b, one))
#define AT(name) WRAP(name, PATH(a, b, one))

FIRST(open) FIRST(open64) FIRST(stat) FIRST(stat64) FIRST(lstat) FIRST(lstat64) FIRST(access)
FIRST(opendir) FIRST(mkdir) FIRST(rmdir) FIRST(unlink) FIRST(chdir) FIRST(chmod) FIRST(readlink)
SECOND(__xstat64) SECOND(__lxstat64) SECOND(symlink) SECOND(inotify_add_watch)
AT(openat) AT(openat64) AT(fstatat64) AT(unlinkat) AT(utimensat)
WRAP(link, PATH(HERE, a, one), PATH(HERE, b, two))

/* A rename to another spelling of the same name keeps that spelling. */
static void keep_last_name(const char *from, char *to, const char *typed) {
    const char *slash = strrchr(typed, '/');
    size_t last = slash ? slash - typed : 0;
    if (to != typed && !strcmp(from, to)) strcpy(to + last, typed + last);
}
WRAP(rename, long typed = b; PATH(HERE, a, one), PATH(HERE, b, two);
     keep_last_name((char *)a, (char *)b, (char *)typed))
