// The `main` for a file of host functions. It calls one with whatever arguments it is sent.
#include <stdint.h>

#include <type_traits>
#include <utility>

uint64_t matmill_forward(const char* name, const uint64_t (&arguments)[24]);

alignas(256) static char matmill_arguments[64][256];

template <class Result, class... Parameters, size_t... I>
void matmill_call(Result (*function)(Parameters...), std::index_sequence<I...>) {
  function(*reinterpret_cast<std::remove_reference_t<Parameters>*>(matmill_arguments[I])...);
}

template <class Result, class... Parameters>
void matmill_call(Result (*function)(Parameters...)) {
  matmill_call(function, std::index_sequence_for<Parameters...>());
}

// Each function is a `case` of `CALLS`.
int main() {
  for (;;) switch (matmill_forward("next", {uint64_t(matmill_arguments)})) {
      CALLS
    }
}
