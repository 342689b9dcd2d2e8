#include <stddef.h>
#include <stdint.h>

enum { PN_MAX_WATCHES = 1024 };

// pn_watch_start gives 0 or an errno, and without keep only tries. pn_watch gives the number of a watch or -1.
int pn_watch_start(int keep);
int pn_watch(uintptr_t start, size_t size);
int pn_intact(int watch);
void pn_unwatch(int watch);
