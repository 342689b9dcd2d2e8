#include <stdint.h>

// How often this process has forked.
extern uint64_t fork_count;

// Whether a child of the forks from one count up to a higher one, or a child of such a child, may be alive.
int children_live(uint64_t from, uint64_t to);
