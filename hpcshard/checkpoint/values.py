"""The names of hpcshard.core.values."""

from hpcshard.core.values import MAX_DIMENSIONS as MAX_DIMENSIONS
from hpcshard.core.values import array_keys as array_keys
from hpcshard.core.values import bytes_of as bytes_of
from hpcshard.core.values import decode as decode
from hpcshard.core.values import dtype_named as dtype_named
from hpcshard.core.values import encode as encode
from hpcshard.core.values import host_copy as host_copy
from hpcshard.core.values import is_float as is_float
from hpcshard.core.values import is_native as is_native
from hpcshard.core.values import known_dtype as known_dtype
from hpcshard.core.values import name_of as name_of
