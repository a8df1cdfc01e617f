#pragma once

#include "tpd/tower_ops.h"

extern const TowerOps cpu_tower_operations;
