// A reference to something callable, like C++26's std::function_ref. It compiles much faster than std::function, and
// never allocates. It does not own the callable, so it is for parameters.
#pragma once

namespace shardwise {

template <class Signature>
class FunctionRef;

template <class... Arguments>
class FunctionRef<void(Arguments...)> {
 public:
  template <class Callable>
  FunctionRef(const Callable& callable) : callable_(&callable), call_(&call<Callable>) {}

  void operator()(Arguments... arguments) const { call_(callable_, arguments...); }

 private:
  template <class Callable>
  static void call(const void* callable, Arguments... arguments) {
    (*static_cast<const Callable*>(callable))(arguments...);
  }

  const void* callable_;
  void (*call_)(const void*, Arguments...);
};

}  // namespace shardwise
