// What assertions.py writes its conditions in. `fits<Ours, Theirs>` says whether a ctypes type,
// spelt as one of these patterns or as a C++ type, is passed and stored as theirs is.

#include <cstddef>
#include <map>
#include <type_traits>
#include <vector>

struct Address;                          // any pointer
template <class To> struct Pointer;      // a pointer to what fits `To`
template <size_t size> struct Integer;   // or an enumeration
template <size_t size> struct Bytes;     // anything of this size
template <class... Each> struct Types;   // a function's result, then its arguments
template <class... Each> struct Callback;

// Lets a type such as `struct name` stand where only a plain name may.
template <class T> using Just = T;

template <class R, class... A> Types<R, A...> types(R (*)(A...));
template <class R, class C, class... A> Types<R, const C *, A...> types(R (C::*)(A...) const);

template <class Ours, class T> constexpr bool fits = std::is_same_v<Ours, std::remove_cv_t<T>>;
template <class T> constexpr bool fits<Address, T *> = true;
template <class To, class T>
constexpr bool fits<Pointer<To>, T *> = std::is_void_v<T> || fits<To, std::remove_cv_t<T>>;

template <class T> constexpr size_t size_of = sizeof(T);
template <> constexpr size_t size_of<void> = 0;
template <size_t size, class T> constexpr bool fits<Bytes<size>, T> = size_of<T> == size;

template <size_t size, class T> constexpr bool fits<Integer<size>, T> = [] {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) return sizeof(T) == size;
    else return false;
}();

template <class... Ours, class... T> constexpr bool fits<Types<Ours...>, Types<T...>> = [] {
    if constexpr (sizeof...(Ours) == sizeof...(T)) return (fits<Ours, T> && ...);
    else return false;
}();

template <class... Ours, class R, class... A>
constexpr bool fits<Callback<Ours...>, R (*)(A...)> = fits<Types<Ours...>, Types<R, A...>>;
