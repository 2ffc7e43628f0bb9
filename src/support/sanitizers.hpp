#pragma once

// Which sanitizer instruments this build. GCC and clang tell that in different ways.

#ifdef __has_feature
#define SYMMEM_HAS_FEATURE(name) __has_feature(name)
#else
#define SYMMEM_HAS_FEATURE(name) 0
#endif

#if defined(__SANITIZE_ADDRESS__) || SYMMEM_HAS_FEATURE(address_sanitizer)
#define SYMMEM_ASAN
#endif
#if defined(__SANITIZE_THREAD__) || SYMMEM_HAS_FEATURE(thread_sanitizer)
#define SYMMEM_TSAN
#endif
