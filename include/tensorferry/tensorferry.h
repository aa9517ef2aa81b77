#pragma once

#include "tensorferry/agent.h"
#include "tensorferry/config.h"
#include "tensorferry/device_link.h"
#include "tensorferry/error.h"
#include "tensorferry/kv.h"
#include "tensorferry/lease.h"
#include "tensorferry/log.h"
#include "tensorferry/memory.h"
#include "tensorferry/peer.h"
#include "tensorferry/reason.h"
#include "tensorferry/storage.h"
#include "tensorferry/transfer.h"
