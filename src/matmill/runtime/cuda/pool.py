"""A pool of our own. CUDA's default one gives all its memory back at each synchronisation."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver

from matmill.runtime.cuda.status import check

_ATTRIBUTE = driver.CUmemPool_attribute


def has_pools(gpu: int) -> bool:
    key = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
    return bool(check(driver.cuDeviceGetAttribute(key, gpu), "describing the GPU"))


def pool_keeping(size: int, gpu: int) -> Any:
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = gpu
    pool = check(driver.cuMemPoolCreate(properties), "making a memory pool")
    key, value = _ATTRIBUTE.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, driver.cuuint64_t(size)
    check(driver.cuMemPoolSetAttribute(pool, key, value), "making a memory pool")
    return pool


def spare(pool: Any) -> int:
    """The bytes that it holds and has not handed out."""
    reserved, used = (
        int(check(driver.cuMemPoolGetAttribute(pool, key), "measuring free memory"))
        for key in (
            _ATTRIBUTE.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
            _ATTRIBUTE.CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
        )
    )
    return max(0, reserved - used)
