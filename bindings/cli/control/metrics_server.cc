#include "bindings/cli/control/metrics_server.h"

#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "allocator/base/errors.h"
#include "allocator/platform/tcp_port.h"
#include "bindings/cli/commands.h"

namespace millpond::cli {
namespace {

constexpr const char* kLoopbackHost = "127.0.0.1";
constexpr int kHttpTimeoutSeconds = 120;
constexpr int kMaxHttpRequestBytes = 16384;

struct ListenAddress {
  std::string host;  // An IPv6 address is in brackets.
  std::uint16_t port = 0;
};

ListenAddress ParseListenAddress(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  const bool has_host = colon != std::string::npos && colon > 0;
  std::uint32_t port = 0;
  if (!absl::SimpleAtoi(colon == std::string::npos ? text : text.substr(colon + 1), &port) ||
      port > UINT16_MAX) {
    ThrowInvalidArgument("--listen needs PORT or HOST:PORT with a port up to 65535, not '" + text +
                         "'.");
  }
  return {has_host ? text.substr(0, colon) : kLoopbackHost, static_cast<std::uint16_t>(port)};
}

void HandleScrape(evhttp_request* request, void* collect_metrics) {
  try {
    const std::string text = (*static_cast<std::function<std::string()>*>(collect_metrics))();
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
                      "text/plain; version=0.0.4; charset=utf-8");
    evbuffer_add(evhttp_request_get_output_buffer(request), text.data(), text.size());
    evhttp_send_reply(request, HTTP_OK, "OK", nullptr);
  } catch (const std::exception& error) {
    absl::FPrintF(stderr, "millpond: %s\n", error.what());
    evhttp_send_error(request, HTTP_INTERNAL, nullptr);
  }
}

}  // namespace

void ServeMetrics(const std::string& address, std::function<std::string()> collect_metrics) {
  const auto [host, port] = ParseListenAddress(address);
  const std::unique_ptr<event_base, void (*)(event_base*)> loop(event_base_new(), event_base_free);
  const std::unique_ptr<evhttp, void (*)(evhttp*)> server(loop ? evhttp_new(loop.get()) : nullptr,
                                                          evhttp_free);
  if (server == nullptr) throw std::runtime_error("Cannot create the HTTP server.");
  evhttp_set_allowed_methods(server.get(), EVHTTP_REQ_GET);
  evhttp_set_timeout(server.get(), kHttpTimeoutSeconds);
  evhttp_set_max_headers_size(server.get(), kMaxHttpRequestBytes);
  evhttp_set_max_body_size(server.get(), kMaxHttpRequestBytes);
  evhttp_set_cb(server.get(), "/metrics", HandleScrape, &collect_metrics);

  const std::string bare_host(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
  errno = 0;
  evhttp_bound_socket* listener =
      evhttp_bind_socket_with_handle(server.get(), bare_host.c_str(), port);
  if (listener == nullptr) {
    const bool is_bind_error = errno == EADDRINUSE || errno == EADDRNOTAVAIL || errno == EACCES;
    ThrowInvalidArgument(absl::StrFormat(
        "Cannot listen on %s:%d: %s.", host, port,
        is_bind_error ? std::strerror(errno) : "the host is not an address of this machine"));
  }
  PrintResult(absl::StrFormat("Serving http://%s:%d/metrics\n", host,
                              internal::ReadBoundPort(evhttp_bound_socket_get_fd(listener))));
  // A client that disconnects during a response must not end the server.
  std::signal(SIGPIPE, SIG_IGN);
  event_base_dispatch(loop.get());
  throw std::runtime_error("The HTTP server's event loop failed.");
}

}  // namespace millpond::cli
