// As much of the XPU runtime's header as bkcl.h needs.
#pragma once

typedef void* XPUStream;
