// The one file that is compiled without AVX2, so that any x86-64 processor can ask.

#include "kernel.h"

#include <cpuid.h>
#include <stdbool.h>

enum { XMM_AND_YMM_STATE = 0x6, EXTENDED_FEATURES = 7 };

static bool system_saves_vectors(void) {
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_OSXSAVE) || !(ecx & bit_AVX)) {
        return false;
    }
    __asm__("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    return (eax & XMM_AND_YMM_STATE) == XMM_AND_YMM_STATE;
}

static bool has_instructions(void) {
    const unsigned needed = bit_AVX2 | bit_BMI | bit_BMI2;
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(EXTENDED_FEATURES, 0, &eax, &ebx, &ecx, &edx) &&
           (ebx & needed) == needed;
}

int kernel_version(void) {
    return system_saves_vectors() && has_instructions() ? KERNEL_VERSION : 0;
}
