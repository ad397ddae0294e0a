/* Every stage, compiled for the instruction set that PATH selects. */
#include "cpu_vectors.h"
#include "cpu_rescore.h"
#include "cpu_states.h"
#include "cpu_estimate.h"
#include "cpu_certify.h"
#include "cpu_noise.h"
#include "cpu_bounds.h"
#include "cpu_draw.h"
