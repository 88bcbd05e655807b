#pragma once

#include "support/ForkGuard.h"

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

namespace attnc {

/// A concurrent map that initializes each key's value once and never evicts it. Lookup is lock-free
/// and does not allocate. Values of different keys can be initialized in parallel.
template <typename Key, typename Value, size_t BucketCount = 1> class OnceMap {
public:
  OnceMap() = default;
  OnceMap(const OnceMap&) = delete;
  OnceMap& operator=(const OnceMap&) = delete;

  ~OnceMap() {
    for (Node* node : buckets_)
      while (node) delete std::exchange(node, node->next);
  }

  /// If `factory` throws, the next caller retries. `key` may have any type that is comparable with
  /// and convertible to Key.
  template <typename Factory> const Value& get(const auto& key, Factory factory, size_t hash = 0) {
    Node& node = findOrInsertNode(key, buckets_[hash % BucketCount]);
    if (!node.ready.load(std::memory_order_acquire)) {
      const auto forkGuard = delayFork();
      const std::lock_guard lock(node.initializationMutex);
      if (!node.value) node.value.emplace(factory());
      node.ready.store(true, std::memory_order_release);
    }
    return *node.value;
  }

  /// Null if the key has no value yet.
  const Value* find(const auto& key, size_t hash = 0) const {
    for (const Node* node = buckets_[hash % BucketCount]; node; node = node->next)
      if (node->key == key)
        return node->ready.load(std::memory_order_acquire) ? &*node->value : nullptr;
    return nullptr;
  }

private:
  struct Node {
    Key key;
    Node* next;
    std::atomic<bool> ready = false;
    std::mutex initializationMutex{};
    std::optional<Value> value{};
  };

  static Node& findOrInsertNode(const auto& key, std::atomic<Node*>& bucket) {
    for (Node* head = bucket;;) {
      for (Node* node = head; node; node = node->next)
        if (node->key == key) return *node;
      std::unique_ptr<Node> newNode(new Node{static_cast<Key>(key), head});
      if (bucket.compare_exchange_strong(head, newNode.get())) return *newNode.release();
    }
  }

  std::array<std::atomic<Node*>, BucketCount> buckets_{};
};

} // namespace attnc
