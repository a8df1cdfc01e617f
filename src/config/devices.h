/* The value of the `devices` key. */
#pragma once

#include "tpd/config.h"

/* Accepts "auto", an array of device names, or the names in one string with commas between them. */
bool devices_parse(const json_t *value, DeviceList *devices, Error *error);
