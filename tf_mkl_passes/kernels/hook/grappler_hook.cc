// A Grappler optimizer that hands each graph to a Python thread, and waits for the answer.
//
// Grappler runs on whichever thread first needs a function, and that thread must not take the GIL:
// the GIL's holder may be waiting for it, as when an iterator is deleted. So it waits only as long
// as the Python thread makes progress, and otherwise keeps the graph as it is.
//
// This is a library of its own, because it also serves where the op library cannot load.
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "runtime/protobuf.h"
#include "tensorflow/c/experimental/grappler/grappler.h"
#include "tf_private/symbols.h"

namespace {

// The Python thread is stuck if it gets less CPU time than this in that long.
constexpr std::chrono::milliseconds kLeastProgress{40};
constexpr std::chrono::seconds kPatience{3};

// How long a graph that is sure to stay as it is waits for the log to say so.
constexpr std::chrono::milliseconds kCourtesy{20};

// frontends/grappler_hook.py has an enum with the same values.
enum Kind { kClosed, kToRewrite, kNotToRun, kNothingToGain };

struct Request {
  Kind kind;
  std::string parts[3];  // the graph, and the lines that name the nodes to keep and to fetch
  std::string answer;
  bool done = false;
};

// The state that a forked child must replace with its own.
struct Mailbox {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::shared_ptr<Request>> waiting;
  std::shared_ptr<Request> current;
  int abandoned = 0;
  bool served = false, warned = false;
  pthread_t server;
  clockid_t server_clock;
};

// Never destroyed: TensorFlow's threads outlive static destructors. The mailbox's mutex guards all.
Mailbox& box = *new Mailbox;
using Names = std::vector<std::string>;
std::shared_ptr<const Names>& worthwhile_ops = *new std::shared_ptr<const Names>(new Names);
bool enabled = false, closed = false;

[[maybe_unused]] const int on_fork = pthread_atfork(
    [] { box.mutex.lock(); }, [] { box.mutex.unlock(); }, [] { new (&box) Mailbox; });

// Functions of libraries that the process has already, and to which a link would bind one version.
struct Borrowed {
  decltype(&TF_GetNodesToPreserveListSize) sizes[2];
  decltype(&TF_GetNodesToPreserveList) lists[2];
  decltype(&TF_SetStatus) set_status;
  void* (*running_state)();
  void* (*own_state)();
  void* (*release_gil)();
  void (*restore_gil)(void*);
} borrowed;

// Lets go of the GIL, if this thread has it. PyGILState_Check cannot tell: once there has been a
// subinterpreter, it always says yes.
class WithoutGil {
 public:
  WithoutGil() {
    void* const own = borrowed.own_state();
    if (own && own == borrowed.running_state()) state_ = borrowed.release_gil();
  }
  ~WithoutGil() noexcept(false) {  // an interpreter that has stopped ends the thread by unwinding
    if (state_) borrowed.restore_gil(state_);
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  void* state_ = nullptr;
};

template <typename Function>
bool Borrow(void* library, const char* name, Function& function) {
  return (function = reinterpret_cast<Function>(dlsym(library, name)));
}

std::string Lines(const TF_GrapplerItem* item, int which, TF_Status* status) {
  int count = 0;
  size_t bytes = 0;
  borrowed.sizes[which](item, &count, &bytes, status);
  std::vector<char*> starts(count);
  std::vector<size_t> lengths(count);
  std::string storage(bytes, '\0'), lines;
  borrowed.lists[which](item, starts.data(), lengths.data(), count, storage.data(), bytes, status);
  for (int i = 0; i < count; ++i) lines.append(starts[i], lengths[i]).push_back('\n');
  return lines;
}

std::chrono::nanoseconds ServerTime() {
  timespec time = {};
  clock_gettime(box.server_clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// Returns the new graph, or nothing.
std::string Ask(const std::shared_ptr<Request>& request) {
  const WithoutGil released;
  std::unique_lock<std::mutex> lock(box.mutex);
  const bool idle = box.waiting.empty() && !box.current;
  box.waiting.push_back(request);
  box.changed.notify_all();
  auto over = [&] { return request->done || closed; };
  if (request->kind != kToRewrite) {
    if (idle) box.changed.wait_for(lock, kCourtesy, over);
    return {};
  }
  for (;;) {
    const auto before = ServerTime();
    if (box.changed.wait_for(lock, kPatience, over)) return std::move(request->answer);
    if (ServerTime() - before < kLeastProgress) {
      request->done = true;
      ++box.abandoned;
      return {};
    }
  }
}

// Whether a node of the serialized GraphDef, outside its library, has one of these ops.
bool HasAnyOp(std::string_view graph_def, const Names& ops) {
  constexpr uint64_t kNode = 1, kOp = 2;
  for (mkl::FieldReader node(graph_def); node.Next();) {
    for (mkl::FieldReader field(node.bytes()); node.number() == kNode && field.Next();) {
      if (field.number() == kOp && std::count(ops.begin(), ops.end(), field.bytes())) return true;
    }
  }
  return false;
}

Kind Triage(std::string_view graph) {
  std::lock_guard<std::mutex> lock(box.mutex);
  if (!enabled || closed) return kClosed;
  if (!box.served) {
    if (!std::exchange(box.warned, true)) {
      std::fputs("tf_mkl_passes: graphs stay stock in this child until it calls enable()\n",
                 stderr);
    }
    return kClosed;
  }
  if (pthread_equal(pthread_self(), box.server)) return kClosed;
  if (!HasAnyOp(graph, *std::atomic_load(&worthwhile_ops))) return kNothingToGain;
  return mkl::tf_private::IsPreparingToRun() ? kToRewrite : kNotToRun;
}

void Optimize(void*, const TF_Buffer* graph, const TF_GrapplerItem* item, TF_Buffer* result,
              TF_Status* status) {
  try {
    const std::string_view bytes(static_cast<const char*>(graph->data), graph->length);
    std::string answer;
    if (const Kind kind = Triage(bytes); kind != kClosed) {
      const auto request = std::make_shared<Request>();
      request->kind = kind;
      if (kind == kToRewrite) request->parts[0] = bytes;
      for (int i : {0, 1}) request->parts[1 + i] = Lines(item, i, status);
      answer = Ask(request);
    }
    // That is how an optimizer tells Grappler that it changed nothing.
    if (answer.empty()) return borrowed.set_status(status, TF_ABORTED, "Nothing to do");
    result->data = std::memcpy(new char[answer.size()], answer.data(), answer.size());
    result->length = answer.size();
    result->data_deallocator = [](void* data, size_t) { delete[] static_cast<char*>(data); };
    borrowed.set_status(status, TF_OK, "");
  } catch (const std::bad_alloc&) {
    borrowed.set_status(status, TF_RESOURCE_EXHAUSTED, "Out of memory");
  } catch (const std::exception& error) {
    borrowed.set_status(status, TF_INTERNAL, error.what());
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void TF_InitGraph(TP_OptimizerRegistrationParams* params, TF_Status*) {
  params->device_type = "CPU";
  params->optimizer->optimize_func = Optimize;
}

// Sets the ops that make a graph worth a look.
bool tf_mkl_look_for(const char** ops, int count) {
  try {
    std::atomic_store(&worthwhile_ops, std::make_shared<const Names>(ops, ops + count));
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

// Called once. Returns whether all that the hook needs is there.
bool tf_mkl_prepare(void* tensorflow, void* python) {
  return Borrow(tensorflow, "TF_GetNodesToPreserveListSize", borrowed.sizes[0]) &&
         Borrow(tensorflow, "TF_GetNodesToPreserveList", borrowed.lists[0]) &&
         Borrow(tensorflow, "TF_GetFetchNodesListSize", borrowed.sizes[1]) &&
         Borrow(tensorflow, "TF_GetFetchNodesList", borrowed.lists[1]) &&
         Borrow(tensorflow, "TF_SetStatus", borrowed.set_status) &&
         (Borrow(python, "PyThreadState_GetUnchecked", borrowed.running_state) ||
          Borrow(python, "_PyThreadState_UncheckedGet", borrowed.running_state)) &&
         Borrow(python, "PyGILState_GetThisThreadState", borrowed.own_state) &&
         Borrow(python, "PyEval_SaveThread", borrowed.release_gil) &&
         Borrow(python, "PyEval_RestoreThread", borrowed.restore_gil);
}

// Called by the Python thread, once in each process.
bool tf_mkl_attach() {
  std::lock_guard<std::mutex> lock(box.mutex);
  box.server = pthread_self();
  return box.served = pthread_getcpuclockid(box.server, &box.server_clock) == 0;
}

bool tf_mkl_is_served() {
  std::lock_guard<std::mutex> lock(box.mutex);
  return box.served;
}

void tf_mkl_switch(bool enable, bool close) {
  std::lock_guard<std::mutex> lock(box.mutex);
  enabled = enable;
  closed |= close;
  box.changed.notify_all();
}

// Waits for a request, whose parts last until the answer, and returns its kind.
int tf_mkl_receive(const char** parts, size_t* sizes) {
  std::unique_lock<std::mutex> lock(box.mutex);
  box.changed.wait(lock, [] { return closed || !box.waiting.empty(); });
  if (closed) return kClosed;
  box.current = box.waiting.front();
  box.waiting.pop_front();
  for (const std::string& part : box.current->parts) *parts++ = part.data(), *sizes++ = part.size();
  return box.current->kind;
}

// An empty answer keeps the graph.
// Returns how many requests were given up since the last answer.
int tf_mkl_answer(const char* graph, size_t size) {
  std::lock_guard<std::mutex> lock(box.mutex);
  const std::shared_ptr<Request> request = std::move(box.current);
  if (!request) return 0;  // this thread forked, and is the child's
  request->done = true;
  box.changed.notify_all();
  try {
    request->answer.assign(graph, size);
  } catch (const std::bad_alloc&) {
    ++box.abandoned;
  }
  return std::exchange(box.abandoned, 0);
}

}  // extern "C"
#pragma GCC visibility pop
