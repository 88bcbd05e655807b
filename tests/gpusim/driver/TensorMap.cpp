// cuTensorMapEncodeTiled, with the rules that cuda.h gives for it.

#include "machine/TensorMap.h"

#include "driver/Driver.h"

#include <cinttypes>

using namespace gpusim;

namespace {

void check(bool holds, const std::string& reason) {
  require(holds, CUDA_ERROR_INVALID_VALUE, reason);
}

void checkSimulated(bool holds, const char* what) {
  require(holds, CUDA_ERROR_NOT_SUPPORTED, format("%s not simulated", what));
}

void setAddress(TensorMap& map, const void* address) {
  map.address = reinterpret_cast<uint64_t>(address);
  check(address && map.address % 16 == 0, "the global address is null or no multiple of 16");
}

} // namespace

CUresult cuTensorMapEncodeTiled(CUtensorMap* out, CUtensorMapDataType dataType, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* elementStrides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return serve(__func__, [&] {
    constexpr const char* typeNames[] = {"u8",  "u16", "u32", "s32",  "u64", "s64",
                                         "f16", "f32", "f64", "bf16", "f32"};
    currentContext();
    require(driver().options.architecture().sm >= 90, CUDA_ERROR_NOT_SUPPORTED,
            "tensor maps need sm_90");
    void* const bytes = out;
    check(bytes && reinterpret_cast<uintptr_t>(bytes) % 64 == 0,
          "the map is not aligned to 64 bytes");
    check(rank >= 1 && rank <= TensorMap::maxRank, format("the rank is %u, not from 1 to 5", rank));
    check(extents && box && elementStrides && (strides || rank == 1), "an array is null");
    check(promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B, "unknown L2 promotion");
    checkSimulated(dataType < std::size(typeNames), "tf32 and packed element types are");
    checkSimulated(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE, "interleaving is");
    checkSimulated(swizzle <= CU_TENSOR_MAP_SWIZZLE_128B, "this swizzle is");

    const Type type = *typeNamed(typeNames[dataType]);
    TensorMap map{.tag = TensorMap::validTag,
                  .rank = static_cast<uint8_t>(rank),
                  .swizzleWidth = static_cast<uint8_t>(16 << swizzle),
                  .fillsNan = fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE};
    std::string_view(typeNames[dataType]).copy(map.typeName, sizeof(map.typeName) - 1);
    setAddress(map, address);
    check(!map.fillsNan || type.isFloat(), "only floating types can be filled with NaN");
    uint64_t boxBytes = type.bytes;
    for (unsigned axis = 0; axis < rank; ++axis) {
      map.extents[axis] = extents[axis];
      map.strides[axis] = axis ? strides[axis - 1] : 0;
      map.box[axis] = box[axis];
      boxBytes *= box[axis];
      check(extents[axis] >= 1 && extents[axis] <= uint64_t{1} << 32,
            format("extent %u is %" PRIu64 ", not from 1 to 2^32", axis, map.extents[axis]));
      check(map.strides[axis] % 16 == 0 && map.strides[axis] < uint64_t{1} << 40,
            format("stride %u is %" PRIu64 ", not a multiple of 16 below 2^40", axis,
                   map.strides[axis]));
      check(box[axis] >= 1 && box[axis] <= 256,
            format("box side %u is %u, not from 1 to 256", axis, box[axis]));
      check(elementStrides[axis] >= 1 && elementStrides[axis] <= 8,
            "an element stride is not from 1 to 8");
      checkSimulated(axis == 0 || elementStrides[axis] == 1, "element strides are");
      // Nothing documents what hardware does with these.
      checkSimulated(axis == 0 || map.strides[axis] || extents[axis] == 1,
                     "a zero stride with an extent above 1 is");
    }
    const unsigned rowBytes = box[0] * type.bytes;
    check(rowBytes % 16 == 0, format("the box's rows have %u bytes, no multiple of 16", rowBytes));
    check(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || rowBytes <= map.swizzleWidth,
          format("the box's rows have %u bytes, more than the swizzle's %u", rowBytes,
                 map.swizzleWidth));
    check(boxBytes <= static_cast<uint64_t>(driver().options.architecture().sharedPerSm()),
          "the box is larger than shared memory");
    // Not an assignment: cuda.h aligns the type to more than the 64 bytes that it asks of callers.
    std::memset(bytes, 0, sizeof(CUtensorMap));
    std::memcpy(bytes, &map, sizeof(map));
  });
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* handle, void* address) {
  return serve(__func__, [&] {
    auto* map = reinterpret_cast<TensorMap*>(handle);
    check(map && map->tag == TensorMap::validTag, "the map has not been encoded");
    setAddress(*map, address);
  });
}
