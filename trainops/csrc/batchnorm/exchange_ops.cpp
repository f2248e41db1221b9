// The ops with which Python opens, watches and closes an exchange. They take its handle.
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "launcher.h"

namespace trainops::batchnorm {
namespace {

Exchange& exchange_at(int64_t handle) { return *Exchange::from_handle(handle); }
Mailbox& mailbox_at(int64_t handle) { return *exchange_at(handle).mailbox; }

// An op's strings must be text, so an address travels as the values of its bytes.
std::vector<int64_t> mailbox_address(int64_t handle) {
  const std::string bytes = mailbox_at(handle).address();
  return {bytes.begin(), bytes.end()};
}

void connect_mailbox(int64_t handle, const std::vector<std::vector<int64_t>>& addresses) {
  std::vector<std::string> all;
  for (const auto& values : addresses) all.emplace_back(values.begin(), values.end());
  mailbox_at(handle).connect(all);
}

void take_mailbox(int64_t handle, int64_t device) {
  exchange_at(handle).check_alive();
  const c10::cuda::CUDAGuard guard(device);
  mailbox_at(handle).take(c10::cuda::getCurrentCUDAStream());
}

// The layer and the rank of the wait that `waited` tells of.
std::tuple<std::string, int64_t> awaited(int64_t handle) {
  const volatile Control& control = mailbox_at(handle).control();
  const char* const layer = control.layer;
  return {layer ? layer : "SyncBN", int(control.awaited_rank)};
}

// Python would take longer to issue each than the GPU takes to run it.
Tensor add_up_repeatedly(Tensor row, int64_t handle, int64_t times) {
  const bool is_in_place = !exchange_at(handle).mailbox;
  if (is_in_place) row = row.clone();
  while (times-- > 0) {
    if (is_in_place) {
      Launcher::exchange_alone(row, handle, row.numel() / 2, true);
    } else {
      row = Launcher::share(row, handle, true);
    }
  }
  return row;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(_trainops_batchnorm, m) {
  m.def("open_exchange", &Exchange::open);
  m.def("open_mailbox", &Exchange::with_mailbox);
  m.def("open_between_streams", &Exchange::between_streams);
  m.def("label_exchange", &Exchange::with_label);
  m.def("close_exchange", [](int64_t handle) { exchange_at(handle).close(); });
  m.def("waited", [](int64_t handle) { return exchange_at(handle).waited(); });
  m.def("has_mailbox", [](int64_t handle) { return exchange_at(handle).mailbox != nullptr; });
  m.def("mailbox_address", &mailbox_address);
  m.def("connect_mailbox", &connect_mailbox);
  m.def("take_mailbox", &take_mailbox);
  m.def("awaited", &awaited);
  m.def("limit_waits", [](int64_t handle, double seconds) {
    mailbox_at(handle).control().limit = uint64_t(std::min(seconds, 1e9) * 1e9);
  });
  m.def("stop_waits", [](int64_t handle) { mailbox_at(handle).control().is_stopped = 1; });
  m.def("share", &Launcher::share);
  m.def("add_up_repeatedly", &add_up_repeatedly);
  m.def("exchange", &Launcher::exchange_alone);
  m.def("set_replay", [](int64_t state) { replay = Replay(state); });
}

}  // namespace trainops::batchnorm
