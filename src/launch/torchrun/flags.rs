//! Every flag of torchrun 2.16, and what becomes of it here.

/// One of torchrun's flags.
pub struct Flag {
    /// Its long name, without the two hyphens.
    pub name: &'static str,
    /// Its letter, if it has one.
    pub short: Option<char>,
    /// What the help calls its value. A switch has none.
    pub value: Option<&'static str>,
    pub(super) support: Support,
}

pub(super) enum Support {
    /// With what it does.
    Works(&'static str),
    /// With the reason.
    NoEffect(&'static str),
    /// With the reason.
    Refused(&'static str),
}

use Support::{NoEffect, Refused, Works};

impl Flag {
    const fn new(name: &'static str, value: &'static str, support: Support) -> Self {
        Self { name, short: None, value: Some(value), support }
    }

    const fn switch(name: &'static str, support: Support) -> Self {
        Self { name, short: None, value: None, support }
    }

    const fn or(self, letter: char) -> Self {
        Self { short: Some(letter), ..self }
    }

    /// Its line in the help.
    pub fn help(&self) -> String {
        match self.support {
            Works(meaning) => meaning.into(),
            NoEffect(reason) => format!("No effect: {reason}"),
            Refused(reason) => format!("Refused: {reason}"),
        }
    }
}

const NO_PYTHON: &str = "PROGRAM is started as it is, and not by Python";
const USE_GREP: &str = "no filtered copy of the output is kept; use grep on the files of --log-dir";

/// Those that work come first.
#[rustfmt::skip]
pub const FLAGS: &[Flag] = &[
    Flag::new("nproc-per-node", "N", Works("Ranks to start: a number, gpu or cpu for one per GPU or core, or auto for gpu if there is one [default: 1]")),
    Flag::new("nnodes", "N", Works("Hosts in the job, on each of which this command is run; MIN:MAX makes the job elastic [default: 1]")),
    Flag::new("node-rank", "N", Works("This host's place among them [default: 0]")),
    Flag::new("master-addr", "HOST", Works("An address of node 0, where the job meets [default: 127.0.0.1]")),
    Flag::new("master-port", "PORT", Works("The port there [default: a free one on one host; 29500 on several, or 29400 with c10d]")),
    Flag::new("rdzv-id", "ID", Works("The job's name, which ranks find in TORCHELASTIC_RUN_ID")),
    Flag::new("rdzv-endpoint", "HOST[:PORT]", Works("Where the job meets, in place of --master-addr and --master-port")),
    Flag::new("rdzv-backend", "NAME", Works("How hosts get their places: static, from --node-rank, or c10d, as they arrive [default: static]")),
    Flag::new("rdzv-conf", "KEY=VALUE,...", Works("timeout or join_timeout: seconds to wait for the other hosts; is_host: whether this is node 0 under c10d")),
    Flag::switch("standalone", Works("Run on this host alone, on a free loopback port")),
    Flag::new("max-restarts", "N", Works("How many times to start all ranks anew after a failure, or a replica in a row [default: 0, or 8]")),
    Flag::new("role", "NAME", Works("The name that this host's ranks find in ROLE_NAME [default: default]")),
    Flag::new("log-dir", "DIR", Works("Also write each rank's output to DIR/attempt_N/RANK/{stdout,stderr}.log")),
    Flag::new("redirects", "STREAMS", Works("Log these streams and do not show them: 1 is stdout, 2 stderr, 3 both; or by local rank, as 0:1,1:3")).or('r'),
    Flag::new("tee", "STREAMS", Works("Log these streams, and show their lines with a prefix")).or('t'),
    Flag::new("log-line-prefix-template", "TEXT", Works("That prefix, with ${role_name}, ${local_rank}, ${rank} or ${hostname} in it")),
    Flag::new("local-ranks-filter", "RANKS", Works("Show the output of these local ranks alone, such as 0,4")),
    Flag::new("signals-to-handle", "SIGNALS", Works("The signals that stop the job, and are passed on to its ranks [default: SIGTERM,SIGINT,SIGHUP,SIGQUIT]")),
    Flag::new("shutdown-timeout", "SECONDS", Works("How long ranks then have to end [default: 5, or the job's timeout if they save]")),
    Flag::new("numa-binding", "MODE", Works("Bind each rank to cores near its GPU: node, socket, exclusive or core-complex")),

    Flag::switch("no-python", NoEffect(NO_PYTHON)),
    Flag::new("start-method", "METHOD", NoEffect(NO_PYTHON)),
    Flag::new("monitor-interval", "SECONDS", NoEffect("a rank's end is noticed at once")),
    Flag::new("exit-barrier-timeout", "SECONDS", NoEffect("launchers wait for each other's end for as long as they answer")),
    Flag::new("local-addr", "HOST", NoEffect("ranks listen on their route to node 0, or on DEVICEMESH_INTERFACE")),
    Flag::new("event-log-handler", "NAME", NoEffect("no events are recorded")),

    Flag::switch("module", Refused(NO_PYTHON)).or('m'),
    Flag::switch("run-path", Refused(NO_PYTHON)),
    Flag::new("logs-specs", "NAME", Refused("it names a class of Python's; use --log-dir, --redirects and --tee")),
    Flag::new("duplicate-stdout-filters", "WORDS", Refused(USE_GREP)),
    Flag::new("duplicate-stderr-filters", "WORDS", Refused(USE_GREP)),
    Flag::switch("virtual-local-rank", Refused("each rank needs its own LOCAL_RANK, by which it picks its GPU")),
    Flag::new("print-completion", "SHELL", Refused("use `devicemesh completions SHELL`")),
];
