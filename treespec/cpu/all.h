/* Every kernel, for the instruction set of the file that includes this. */
#include "tasks.h"

#include "lines.h"

#include "attention.h"
#include "product.h"
#include "rowwise.h"

#include "layer.h"
