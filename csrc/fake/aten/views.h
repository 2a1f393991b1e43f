// One call's tensors, seen as the CPU's, and its results as the card's. No data
// is copied, and what aliases on one side aliases on the other.
#pragma once

#include <ATen/NestedTensorImpl.h>
#include <ATen/core/Tensor.h>

#include "../runtime/host_memory.h"
#include "sparse.h"

namespace torch_accel_ext::fake {

using c10::DispatchKey;
using c10::DispatchKeySet;

// These have had their turn, with the card's tensors, before our kernel runs.
constexpr DispatchKeySet kUpperLayers =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView |
    c10::autocast_dispatch_keyset;

inline c10::BackendComponent backendBit(DeviceType type) {
  return c10::toBackendComponent(c10::computeDispatchKey({}, {}, type));
}

class Views {
 public:
  Views(
      const std::shared_ptr<Machine>& machine,
      Device device,
      CardMemory& memory)
      : machine_(machine), device_(device), memory_(memory) {}

  ~Views() {
    storages_.clear();
    for (auto& [device, host] : tensors_) {
      if (host.use_count() == 1 && isPlain(host) &&
          host.storage().use_count() == 1 && !host.is_inference() &&
          spares_.size() < 8) {
        host.storage().unsafeGetStorageImpl()->reset();
        spares_.push_back(std::move(host));
      }
    }
  }

  Storage toHost(const Storage& storage) {
    if (storage.device_type() != device_.type()) {
      return storage;
    }
    for (const auto& pair : storages_) {
      if (pair.device.is_alias_of(storage)) {
        return pair.host;
      }
    }
    // A view that the kernel makes takes its device from the storage.
    Storage host(
        Storage::use_byte_size_t(),
        storage.nbytes(),
        lend(storage),
        &watchedHost,
        storage.resizable());
    storages_.push_back({storage, host, host.data()});
    return host;
  }

  Tensor toHost(Tensor tensor) {
    for (const auto& [device, host] : tensors_) {
      if (device.is_same(tensor)) {
        return host;
      }
    }
    Tensor host =
        tensor.device().type() == device_.type() ? view(tensor) : tensor;
    return tensors_.emplace_back(std::move(tensor), std::move(host)).second;
  }

  // Carries back what the kernel did to its arguments beside writing values.
  void settle() {
    for (const auto& [device, host, data] : storages_) {
      if (host.data() != data) {
        fill(machine_, device.device().index(), device, host);
      }
    }
    for (const auto& [device, host] : tensors_) {
      if (device.is_same(host) || device.is_nested()) {
        continue;
      }
      if (isSparse(device)) { // Its pieces come before it.
        const Pieces pieces = piecesOnDevice(host);
        if (!isAssembled(device, host, pieces)) {
          assemble(device, host, pieces);
        }
        continue;
      }
      auto* impl = device.unsafeGetTensorImpl();
      copyNames(host, device);
      if (auto now = toDevice(host.storage());
          !now.is_alias_of(device.storage())) {
        impl->set_storage_keep_dtype(std::move(now));
      }
      copyLayout(host, device);
      if (device.is_conj() != host.is_conj() ||
          device.is_neg() != host.is_neg()) {
        impl->_set_conj(host.is_conj());
        impl->_set_neg(host.is_neg());
      }
    }
  }

  Tensor toDevice(Tensor tensor) {
    for (const auto& [device, host] : tensors_) {
      if (host.is_same(tensor)) {
        return device;
      }
    }
    if (isSparse(tensor)) {
      return sparseLike(tensor, piecesOnDevice(tensor));
    }
    if (tensor.use_count() > 1 || tensor.storage().use_count() > 1) {
      return like(tensor, toDevice(tensor.storage()));
    }
    // Nothing else knows of it, as is usual, so it can change sides itself.
    const Storage& storage = tensor.storage();
    auto host = storage.set_data_ptr(c10::DataPtr());
    storage.set_data_ptr_noswap(adopt(
        machine_, device_.index(), std::move(host), storage.nbytes(), storage));
    storage.unsafeGetStorageImpl()->set_allocator(&memory_);
    followStorage(tensor, device_);
    return tensor;
  }

  // A tensor of the same form, on the device of the storage.
  static Tensor like(const Tensor& model, Storage storage) {
    const DispatchKeySet backend(backendBit(storage.device_type()));
    const auto keys = (model.key_set() & kLazy) | backend;
    if (model.is_nested()) {
      const auto* nested = at::native::get_nested_tensor_impl(model);
      return at::detail::make_tensor<at::native::NestedTensorImpl>(
          std::move(storage),
          keys.add(DispatchKey::NestedTensor),
          model.dtype(),
          nested->get_nested_sizes(),
          nested->get_nested_strides(),
          nested->get_storage_offsets());
    }
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), keys.add(DispatchKey::Dense), model.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
        model.sizes(), model.strides(), model.storage_offset());
    copyNames(model, tensor);
    return tensor;
  }

 private:
  static constexpr DispatchKeySet kLazy{
      DispatchKey::Conjugate, DispatchKey::Negative, DispatchKey::ZeroTensor};

  static bool isPlain(const Tensor& tensor) {
    return !tensor.is_nested() && !isSparse(tensor) &&
           !tensor.key_set().has_any(kLazy) && !hasNames(tensor);
  }

  static void copyLayout(const Tensor& from, const Tensor& to) {
    if (to.sizes() != from.sizes() || to.strides() != from.strides() ||
        to.storage_offset() != from.storage_offset()) {
      to.unsafeGetTensorImpl()->set_sizes_and_strides(
          from.sizes(), from.strides(), from.storage_offset());
    }
  }

#if TORCH_SINCE(13) // Tensors have no names any more.
  static bool hasNames(const Tensor&) {
    return false;
  }
  static void copyNames(const Tensor&, const Tensor&) {}
#else
  static bool hasNames(const Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->has_named_tensor_meta();
  }
  static void copyNames(const Tensor& from, const Tensor& to) {
    if (hasNames(from) && from.names() != to.names()) {
      to.unsafeGetTensorImpl()->set_named_tensor_meta(
          from.get_named_tensor_meta()->clone());
    }
  }
#endif

  Pieces piecesOnDevice(const Tensor& host) {
    Pieces pieces = piecesOf(host);
    for (Tensor& piece : pieces) {
      piece = toDevice(piece);
    }
    return pieces;
  }

  // Views of earlier calls. Making one costs a tenth of a small operator.
  static std::vector<Tensor>& spares() {
    thread_local std::vector<Tensor> all;
    return all;
  }

  Tensor view(const Tensor& tensor) {
    if (isSparse(tensor)) {
      Pieces pieces = piecesOf(tensor);
      for (Tensor& piece : pieces) {
        piece = toHost(piece);
      }
      return sparseLike(tensor, pieces);
    }
    const Storage& storage = tensor.storage();
    const bool isSeen =
        std::any_of(storages_.begin(), storages_.end(), [&](const auto& pair) {
          return pair.device.is_alias_of(storage);
        });
    if (isSeen || spares_.empty() || !isPlain(tensor)) {
      return like(tensor, toHost(storage));
    }
    Tensor host = std::move(spares_.back());
    spares_.pop_back();
    auto* impl = host.storage().unsafeGetStorageImpl();
    impl->set_data_ptr_noswap(lend(storage));
    impl->set_nbytes(storage.nbytes());
    impl->set_resizable(storage.resizable());
    if (host.dtype() != tensor.dtype()) {
      host.unsafeGetTensorImpl()->set_storage_and_dtype(
          host.storage(), tensor.dtype());
    }
    copyLayout(tensor, host);
    storages_.push_back({storage, host.storage(), impl->data()});
    return host;
  }

  Storage toDevice(const Storage& host) {
    for (const auto& pair : storages_) {
      if (pair.host.is_alias_of(host)) {
        return pair.device;
      }
    }
    Storage device(
        Storage::use_byte_size_t(), 0, c10::DataPtr(), &memory_, true);
    fill(machine_, device_.index(), device, host);
    storages_.push_back({device, host, host.data()});
    return device;
  }

  struct StoragePair {
    Storage device, host;
    const void* data; // Where the host's was before the kernel ran.
  };

  const std::shared_ptr<Machine>& machine_;
  Device device_;
  CardMemory& memory_;
  std::vector<Tensor>& spares_ = spares();
  c10::SmallVector<StoragePair, 8> storages_;
  c10::SmallVector<std::pair<Tensor, Tensor>, 8> tensors_; // Device and host.
};

} // namespace torch_accel_ext::fake
