/* What each family calls its tower's tensors. Each is [PART_COUNT]. */
#pragma once

#include "tpd/tower.h"

extern const PartNames qwen_tower_names[], gemma_tower_names[], idefics_tower_names[];
