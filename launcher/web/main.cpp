// The server behind `sgang dashboard` and `sgang logviewer`. It is a program of its own so that
// `sgang`, which every task starts, does not need the HTTP library and what that loads.

#include <fcntl.h>
#include <httplib.h>

#include <csignal>

#include "base/text.h"
#include "comm/protocol/proof.h"
#include "launcher/process/signals.h"
#include "launcher/report/tunnel.h"
#include "launcher/web/api.h"
#include "launcher/web/assets.h"
#include "launcher/web/reception.h"

namespace sgang::web {
namespace {

// The library holds a request of any length in memory, and a thread for as long as it takes to
// come. So it only gets to answer those that Reception has read, and that have the token.
class Http final : public httplib::Server {
 public:
  std::string response_to(const std::string& request) {
    httplib::detail::BufferStream stream;
    stream.write(request.data(), request.size());
    respond(*this, stream);
    return stream.get_buffer().substr(request.size());
  }

 private:
  // Later releases of the library also take the addresses of both ends.
  template <typename Self>
  static void respond(Self& self, httplib::Stream& stream) {
    bool closed = false;
    if constexpr (requires { self.process_request(stream, true, closed, nullptr); }) {
      self.process_request(stream, true, closed, nullptr);
    } else {
      self.process_request(stream, "", 0, "", 0, true, closed, nullptr);
    }
  }
};

class Server {
 public:
  Server(const std::string& only, Duration poll) : api_(only, poll) {
    http_.set_default_headers(
        {{"Content-Security-Policy",
          "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
         {"X-Content-Type-Options", "nosniff"},
         {"Referrer-Policy", "no-referrer"},
         {"Cache-Control", "no-store"}});
    // Before any body is read.
    http_.set_pre_routing_handler(
        [this](const httplib::Request& request, httplib::Response& response) {
          answer(request, response);
          return httplib::Server::HandlerResponse::Handled;
        });
  }

  const std::string& root() const { return root_; }

  // False if it was a signal that ended it.
  bool serve_until_idle(Reception& reception, Duration idle, process::Signals& signals) {
    httplib::ThreadPool threads(8);
    bool signalled = false;
    for (auto used = Clock::now(); !signalled && Clock::now() < used + idle;) {
      for (Reception::Request& request : reception.wait(used + idle, signals.interest())) {
        if (!has_token(request.text)) {
          write_fully(request.connection.get(), refusal);
          continue;
        }
        used = Clock::now();
        threads.enqueue([this, held = std::make_shared<Reception::Request>(std::move(request))] {
          send(held->connection.get(), http_.response_to(held->text));
        });
      }
      signalled = !signals.take().empty();
    }
    threads.shutdown();
    return !signalled;
  }

 private:
  static constexpr std::string_view refusal =
      "HTTP/1.1 403 Forbidden\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n"
      R"({"error":"open the whole address that sgang printed"})";

  static void send(int connection, std::string_view response) {
    const timeval patience{.tv_sec = 5};
    ::setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    ::fcntl(connection, F_SETFL, 0);
    write_fully(connection, response);
  }

  // The request begins "METHOD /TOKEN/...".
  bool has_token(std::string_view request) const {
    request.remove_prefix(request.find(' ') + 1);
    const std::string path = std::string(request.substr(0, request.find_first_of(" ?"))) + "/";
    return protocol::equal_in_constant_time(path.substr(0, root_.size()), root_);
  }

  void answer(const httplib::Request& request, httplib::Response& response) {
    const auto reply = [&](int status, const Json& body) {
      response.status = status;
      // With no charset the library would compress it, and its Brotli takes seconds.
      response.set_content(dump_json(body), "application/json; charset=utf-8");
    };
    if (request.method != "GET" && request.method != "HEAD") {
      return reply(405, {{"error", "the dashboard only shows"}});
    }
    if (request.path.size() < root_.size()) return response.set_redirect(root_);
    const std::string name = request.path.substr(root_.size());
    if (const auto asset = assets().find(name.empty() ? "index.html" : name);
        asset != assets().end()) {
      const std::map<std::string, std::string> types{{".html", "text/html; charset=utf-8"},
                                                     {".css", "text/css; charset=utf-8"},
                                                     {".js", "text/javascript; charset=utf-8"},
                                                     {".svg", "image/svg+xml"}};
      response.status = 200;
      return response.set_content(std::string(asset->second),
                                  types.at(fs::path(asset->first).extension()));
    }
    try {
      reply(200, ask(name, request));
    } catch (const InputError& error) {
      reply(404, {{"error", error.what()}});
    } catch (const std::exception& error) {
      reply(500, {{"error", error.what()}});
    }
  }

  Json ask(const std::string& name, const httplib::Request& request) {
    const auto value = [&](const char* key) { return request.get_param_value(key); };
    if (name == "api/jobs") return api_.jobs(value("search"));
    if (name == "api/job") return api_.job(value("name"));
    if (name == "api/nodes") return api_.nodes();
    if (name != "api/logs") throw InputError("there is no such page");
    return api_.logs(value("name"), value("source"), value("search"),
                     to_number<size_t>(value("lines")).value_or(500));
  }

  // In the path, and not in a cookie, which a browser would also send to the host's other ports.
  std::string root_ = "/" + random_hex(16) + "/";
  Api api_;
  Http http_;
};

int serve(const Json& settings) {
  process::Signals signals{SIGINT, SIGTERM, SIGHUP};
  const spec::Seconds idle(settings.at("idle").get<int64_t>());
  Server server(settings.at("only"), spec::Seconds(settings.at("poll").get<int64_t>()));
  Reception reception(settings.at("port"));
  const int port = reception.port();
  const std::string url = fmt::format("http://127.0.0.1:{}{}", port, server.root());
  const std::string ssh = report::tunnel_to("127.0.0.1", port);
  if (settings.at("json") == true) {
    fmt::print("{}\n", dump_json({{"url", url}, {"ssh", ssh}, {"pid", ::getpid()}}));
  } else {
    fmt::print(
        "Open {}\nFrom another machine, first run: {}\n"
        "Whoever has that address can read your jobs. Ctrl-C ends this, and so does {} unused.\n",
        url, ssh, spec::format_duration(idle));
  }
  std::fflush(stdout);
  if (server.serve_until_idle(reception, idle, signals)) {
    log_line(
        fmt::format("sgang: the dashboard has ended after {} unused", spec::format_duration(idle)));
  }
  return 0;
}

}  // namespace
}  // namespace sgang::web

int main(int argc, char** argv) {
  using namespace sgang;
  try {
    if (argc != 2) throw Error("this program is started by `sgang dashboard`");
    return web::serve(parse_json(argv[1]));
  } catch (const std::exception& error) {
    log_line(fmt::format("sgang: {}", error.what()));
    return exit_failure;
  }
}
