"""Kept until its importers use `config.layers`."""

from ..layers import ADMIN_KEY_VARIABLE as ADMIN_KEY_VARIABLE
from ..layers import METRICS_KEY_VARIABLE as METRICS_KEY_VARIABLE
from ..layers import PUBLISHED_VARIABLE as PUBLISHED_VARIABLE
from ..layers import VLLM_LIMITS as VLLM_LIMITS
