// The list of formats, and the way from a run-time Format to its struct.
#pragma once

#ifndef __METAL_VERSION__
#include <cstddef>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

#include "quern/tensor.h"
#endif

#include "formats/first_generation.h"
#include "formats/floats.h"
#include "formats/fp4.h"
#include "formats/iq1.h"
#include "formats/iq2.h"
#include "formats/iq3.h"
#include "formats/iq4.h"
#include "formats/q2_k.h"
#include "formats/q3_k.h"
#include "formats/q4_0.h"
#include "formats/q4_1.h"
#include "formats/q4_k.h"
#include "formats/q5_0.h"
#include "formats/q5_1.h"
#include "formats/q5_k.h"
#include "formats/q6_k.h"
#include "formats/q8_0.h"
#include "formats/tq1_0.h"
#include "formats/tq2_0.h"

namespace quern {

template <class... Blocks>
struct FormatList {};

#ifdef QUERN_FEW_FORMATS  // for quick builds while working on a kernel
using AllFormats = FormatList<F32, F16, BF16, Q4_0, Q8_0, Q4_K, Q6_K>;
#else
using AllFormats =
    FormatList<F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, NVFP4,
               IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, TQ1_0, TQ2_0, Q4_0_V1, Q4_1_V1, Q4_2, Q4_3>;
#endif

#ifndef __METAL_VERSION__
std::optional<FormatInfo> find_format(uint32_t gguf_type);

// Calls visit(std::type_identity<Block>{}) with the format's struct. Throws if there is none.
template <class Visitor>
void visit_format(Format format, Visitor&& visit) {
  format_info(format);
  [&]<class... Blocks>(FormatList<Blocks...>) {
    ((format == Blocks::kFormat ? visit(std::type_identity<Blocks>{}) : void()), ...);
  }(AllFormats{});
}

// Decodes whole blocks, enough to fill `weights`. `blocks` is aligned as the format's struct is.
void dequantize(Format format, const std::byte* blocks, std::span<float> weights);
#endif

}  // namespace quern
