/* Stands in for the toolkit's header, whose arithmetic exists only on a GPU. */
#pragma once

#include "numbers.hh"
