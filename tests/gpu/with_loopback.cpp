// Usage: with_loopback COMMAND...
// Brings the loopback interface up, and runs the command. It is for a fresh network namespace, on a host without `ip`.
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

int main(int count, char** arguments) {
  ifreq request{};
  std::memcpy(request.ifr_name, "lo", sizeof("lo"));
  request.ifr_flags = IFF_UP;
  if (count > 1 && ::ioctl(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), SIOCSIFFLAGS, &request) == 0)
    ::execvp(arguments[1], arguments + 1);
  std::perror("with_loopback");
  return 1;
}
