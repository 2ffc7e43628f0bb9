#include "memory/free_list.hpp"

#include <algorithm>
#include <utility>

#include "support/digest.hpp"

// A treap: a search tree by place and a heap by a pseudo-random priority, which keeps it shallow.
// Each node knows the largest range at or below it, so a search passes over holes that are too
// small without visiting them.
namespace symmem::detail {

struct FreeList::Node {
  Extent range;
  std::uint64_t priority;
  std::size_t largest = range.bytes;
  std::unique_ptr<Node> left = {};
  std::unique_ptr<Node> right = {};
};

namespace {

using Tree = std::unique_ptr<FreeList::Node>;
using Place = FreeList::Place;

std::size_t largest_in(const Tree& tree) {
  return tree ? tree->largest : 0;
}

void refresh(FreeList::Node& node) {
  node.largest = std::max({node.range.bytes, largest_in(node.left), largest_in(node.right)});
}

/// Leaves the ranges before `place` in the tree, and returns the others.
Tree split_off(Tree& tree, Place place) {
  if (!tree) return nullptr;
  if (tree->range.place < place) {
    Tree rest = split_off(tree->right, place);
    refresh(*tree);
    return rest;
  }
  Tree rest = std::move(tree);
  tree = std::move(rest->left);
  rest->left = split_off(tree, place);
  refresh(*rest);
  return rest;
}

/// All of `first` lies before all of `second`.
Tree join_trees(Tree first, Tree second) {
  if (!first || !second) return first ? std::move(first) : std::move(second);
  if (first->priority > second->priority) {
    first->right = join_trees(std::move(first->right), std::move(second));
    refresh(*first);
    return first;
  }
  second->left = join_trees(std::move(first), std::move(second->left));
  refresh(*second);
  return second;
}

void insert_node(Tree& tree, Tree node) {
  if (tree && tree->priority > node->priority) {
    Tree& side = node->range.place < tree->range.place ? tree->left : tree->right;
    insert_node(side, std::move(node));
  } else {
    node->right = split_off(tree, node->range.place);
    node->left = std::exchange(tree, nullptr);
    tree = std::move(node);
  }
  refresh(*tree);
}

/// Gives the range at `place` new bounds, which must not pass another range. An empty one goes.
void resize_range(Tree& tree, Place place, std::size_t offset, std::size_t bytes) {
  if (place != tree->range.place) {
    resize_range(place < tree->range.place ? tree->left : tree->right, place, offset, bytes);
  } else if (bytes == 0) {
    tree = join_trees(std::move(tree->left), std::move(tree->right));
    return;
  } else {
    tree->range.place.offset = offset;
    tree->range.bytes = bytes;
  }
  refresh(*tree);
}

const FreeList::Extent* first_fit_in(const Tree& tree, std::size_t bytes, SegmentId from) {
  if (largest_in(tree) < bytes) return nullptr;
  if (tree->range.place.segment >= from) {
    if (const FreeList::Extent* earlier = first_fit_in(tree->left, bytes, from)) return earlier;
    if (tree->range.bytes >= bytes) return &tree->range;
  }
  return first_fit_in(tree->right, bytes, from);
}

Place end_of(const FreeList::Extent& extent) {
  return {extent.place.segment, extent.place.offset + extent.bytes};
}

void add_streams(const FreeList::Extent& from, FreeList::Extent& to) {
  for (Stream stream : from.streams) {
    if (std::ranges::find(to.streams, stream) == to.streams.end()) to.streams.push_back(stream);
  }
}

}  // namespace

FreeList::FreeList() noexcept = default;
FreeList::~FreeList() = default;

const FreeList::Extent* FreeList::first_fit(std::size_t bytes, SegmentId from) const noexcept {
  return first_fit_in(root_, bytes, from);
}

FreeList::Extent FreeList::take(const Extent& range, std::size_t bytes) {
  Extent extent{range.place, bytes, range.segment, range.streams};
  resize_range(root_, range.place, range.place.offset + bytes, range.bytes - bytes);
  return extent;
}

void FreeList::give_back(Extent extent) {
  // Both neighbours lie on the way to where the extent belongs.
  Extent* before = nullptr;
  Extent* after = nullptr;
  for (Node* node = root_.get(); node != nullptr;) {
    if (end_of(node->range) == extent.place) before = &node->range;
    if (node->range.place == end_of(extent)) after = &node->range;
    node = (extent.place < node->range.place ? node->left : node->right).get();
  }
  if (before == nullptr && after == nullptr) {
    const std::uint64_t priority = digest_of(0, extent.place.offset, extent.place.segment);
    return insert_node(root_, std::make_unique<Node>(Node{std::move(extent), priority}));
  }
  Extent& merged = before != nullptr ? *before : *after;
  add_streams(extent, merged);
  if (before != nullptr && after != nullptr) {
    add_streams(*after, merged);
    extent.bytes += after->bytes;
    resize_range(root_, after->place, 0, 0);
  }
  resize_range(root_, merged.place, std::min(merged.place.offset, extent.place.offset),
               merged.bytes + extent.bytes);
}

void FreeList::forget(SegmentId segment) noexcept {
  Tree later = split_off(root_, {segment + 1, 0});
  split_off(root_, {segment, 0});
  root_ = join_trees(std::move(root_), std::move(later));
}

}  // namespace symmem::detail
