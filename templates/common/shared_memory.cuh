extern __shared__ __align__(128) unsigned char shared_memory[];

template <class T> DEVICE T& shared(u32 offset) { return *reinterpret_cast<T*>(shared_memory + offset); }
