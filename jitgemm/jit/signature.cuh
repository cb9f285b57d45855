// A cubin knows only its parameters' sizes. So this is compiled with the source, and spells their types in a symbol.
namespace jitgemm_signature {
template <class T, class = decltype(sizeof(T))> constexpr long size(int) { return sizeof(T); }
template <class T, class = decltype(sizeof(T))> constexpr long alignment(int) { return alignof(T); }
template <class T> constexpr long size(...) { return 1; }
template <class T> constexpr long alignment(...) { return 1; }
template <class T> constexpr long kind(const volatile T*) { return __is_enum(T) ? 2 : 0; }
constexpr long kind(const volatile void*) { return 0; }
#define JITGEMM_KIND(T, number) constexpr long kind(const volatile T*) { return number; }
JITGEMM_KIND(bool, 1) JITGEMM_KIND(float, 4) JITGEMM_KIND(double, 4)
JITGEMM_KIND(char, 3) JITGEMM_KIND(unsigned char, 3) JITGEMM_KIND(unsigned short, 3) JITGEMM_KIND(unsigned, 3)
JITGEMM_KIND(unsigned long, 3) JITGEMM_KIND(unsigned long long, 3) JITGEMM_KIND(signed char, 2)
JITGEMM_KIND(short, 2) JITGEMM_KIND(int, 2) JITGEMM_KIND(long, 2) JITGEMM_KIND(long long, 2)
#undef JITGEMM_KIND
template <class T> struct Parameter { using Element = T; static constexpr long access = 0; };
template <class T> struct Parameter<const T*> { using Element = T; static constexpr long access = 1; };
template <class T> struct Parameter<T*> { using Element = T; static constexpr long access = 2; };
template <class T> using Element = typename Parameter<T>::Element;
template <long...> __device__ char facts;
template <class... P> constexpr char* jitgemm_parameters(void (*)(P...)) {
  return &facts<Parameter<P>::access..., kind(static_cast<Element<P>*>(nullptr))..., size<Element<P>>(0)...,
                alignment<Element<P>>(0)...>;
}
}
