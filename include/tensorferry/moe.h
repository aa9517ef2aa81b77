#pragma once

#include "tensorferry/error.h"
#include "tensorferry/moe/exchange.h"
#include "tensorferry/moe/placement.h"
#include "tensorferry/moe/shape.h"
#include "tensorferry/moe/store.h"
