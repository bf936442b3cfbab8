// The seed of the `elf` target: an inlined call, a stub, a frame pointer and mangled names.

int elsewhere(void *);

static inline int inlined(int *number) { return elsewhere(number) + 1; }

int _ZN3app4workEi(int number) { return inlined(&number) * 2; }

int _RNvCs1_3app4main(int size) {
    _Alignas(64) char room[size];
    return elsewhere(room) + _ZN3app4workEi(size);
}
