"""A decoder in which a skipped layer costs nothing."""

from skipnet.extras import require

require("lm")
