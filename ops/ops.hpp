#pragma once

#include <retape/ops/activations.hpp>
#include <retape/ops/attention.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/cross_entropy.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/images.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/inspect.hpp>
#include <retape/ops/losses.hpp>
#include <retape/ops/matmul.hpp>
#include <retape/ops/norm.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/rope.hpp>
#include <retape/ops/shaping.hpp>
#include <retape/ops/softmax.hpp>
