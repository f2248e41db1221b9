// One rank's mailbox, and its view of those of its peers.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>
#include <string>
#include <vector>

#include "peers.h"

namespace trainops::batchnorm {

// Never freed: a peer may still be storing into it, and a graph may hold its address.
class Mailbox {
 public:
  // On the current device.
  Mailbox(int rank, int size);

  // What another process needs to map it.
  std::string address() const;
  // Takes every rank's address. Throws if CUDA cannot map one.
  void connect(const std::vector<std::string>& addresses);
  // For ranks that are streams of one process.
  void connect(const std::vector<Mailbox*>& mailboxes);

  const Peers& peers() const { return peers_; }
  volatile Control& control() const { return *peers_.control; }

  // Exchanges must run in the order in which they were issued. So a stream that takes the mailbox
  // from another first waits for that one.
  void take(cudaStream_t stream);

 private:
  Peers peers_;
  std::mutex mutex_;
  cudaEvent_t handover_;
  cudaStream_t stream_ = nullptr;
  bool is_taken_ = false;
};

}  // namespace trainops::batchnorm
