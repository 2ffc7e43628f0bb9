#pragma once

/// Internal: marks what the shared library exports.
#define SYMMEM_API __attribute__((visibility("default")))
