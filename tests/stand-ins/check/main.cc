// Runs every case, or those whose name contains the argument.
#include <sys/resource.h>

#include "check.h"

static bool run(const Case& test) {
    int errors[2];
    OK(pipe(errors));
    pid_t child = in_child([&] {
        dup2(errors[1], STDERR_FILENO);
        alarm(60);
        test.body();
    });
    close(errors[1]);
    std::string output;
    for (char c; read(errors[0], &c, 1) == 1;) output += c;
    close(errors[0]);

    int status = status_of(child);
    bool rejected = WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT && output.starts_with("stand-in: ");
    bool passed = test.report ? rejected && output.find(test.report) != std::string::npos : status == 0;
    if (!passed)
        printf("FAILED %s: expected %s, got wait status %d\n%s", test.name, test.report ?: "success", status,
               output.c_str());
    return passed;
}

int main(int count, char** arguments) {
    rlimit no_cores = {};
    setrlimit(RLIMIT_CORE, &no_cores);
    int ran = 0, failed = 0;
    for (const Case& test : cases) {
        if (count > 1 && !strstr(test.name, arguments[1])) continue;
        ran++;
        failed += !run(test);
    }
    printf("stand-ins: %d of %d cases passed\n", ran - failed, ran);
    return failed || !ran;
}
