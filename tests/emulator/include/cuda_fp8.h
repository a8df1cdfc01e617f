/* Stands in for the toolkit's header. */
#pragma once

#include "numbers.hh"

#define __nv_cvt_float_to_fp8(number, saturation, format) e4m3_bits(number)
