// A whole layer of edges in either direction, on as many threads as pay.
#pragma once

#include "gradients.h"

namespace kan {

template <class T>
void run_forward(const Layer<T>& layer, const T* bias, T* y);

template <class T>
void run_backward(const Layer<T>& layer, const T* grad, const Gradients<T>& into);

}  // namespace kan
