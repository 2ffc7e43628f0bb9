#pragma once

#define SYMMEM_API __attribute__((visibility("default")))
