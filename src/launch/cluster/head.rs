//! The one place that decides for all launchers of a job.

use std::collections::{BTreeMap, HashMap};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::wire::{Card, FromHead, Line, ToHead};
use crate::error::{Error, Ranks, Result, ensure, error, numbered};
use crate::launch::attempt::{Attempt, Drawn};
use crate::net::{Door, Reach, Token};
use crate::world::store::Server;
use crate::world::{self, MAX_RANKS};

/// Dropping it waits until it has passed on all that node 0 said before hanging up.
pub(super) struct Head {
    door: Option<Door>,
    news: Sender<News>,
    thread: Option<JoinHandle<()>>,
}

enum News {
    Caller(TcpStream),
    /// With the number of the line.
    Heard(usize, Result<ToHead, &'static str>),
    /// Node 0 is leaving.
    Closing,
}

struct Council {
    host: String,
    size: usize,
    max_restarts: usize,
    timeout: Duration,
    token: Drawn,
    lines: HashMap<usize, Line>,
    nodes: BTreeMap<usize, Node>,
    /// Each attempt has a store of its own, so that it reads nothing of the one before.
    store: Option<Server>,
    restarts: usize,
    first_alarm: Option<Error>,
    /// Whether all nodes have been told how the job ends.
    over: bool,
}

struct Node {
    line: usize,
    card: Card,
    ranks: Range<usize>,
    result: Option<Result<()>>,
}

impl Head {
    pub fn start(
        listener: TcpListener,
        host: &str,
        own: &Card,
        token: Token,
        timeout: Duration,
    ) -> Result<Self> {
        let council = Council {
            host: host.into(),
            size: own.nodes,
            max_restarts: own.max_restarts,
            timeout,
            token: Drawn::new()?,
            lines: HashMap::new(),
            nodes: BTreeMap::new(),
            store: None,
            restarts: 0,
            first_alarm: None,
            over: false,
        };
        let (news, inbox) = mpsc::channel();
        let (callers, lines) = (news.clone(), news.clone());
        let refused = |cause| Error::system("listen for the other launchers", cause);
        let admit = move |stream, _| _ = callers.send(News::Caller(stream));
        let door = Door::open(listener, Some(token), admit).map_err(refused)?;
        let thread = thread::Builder::new().name("head".into());
        let thread = thread.spawn(move || council.sit(&inbox, &lines)).map_err(refused)?;
        Ok(Self { door: Some(door), news, thread: Some(thread) })
    }
}

impl Drop for Head {
    fn drop(&mut self) {
        self.door = None;
        let _ = self.news.send(News::Closing);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Council {
    fn sit(mut self, inbox: &Receiver<News>, news: &Sender<News>) {
        let (deadline, mut closing) = (Instant::now() + self.timeout, false);
        for number in 0.. {
            let gathering = self.store.is_none() && !self.over;
            let left = deadline.saturating_duration_since(Instant::now());
            match inbox.recv_timeout(if gathering { left } else { Duration::MAX }) {
                Ok(News::Caller(stream)) => {
                    let news = news.clone();
                    let hear = move |heard| _ = news.send(News::Heard(number, heard));
                    self.lines
                        .extend(Line::open(stream, self.timeout, hear).map(|line| (number, line)));
                }
                Ok(News::Heard(line, heard)) => self.hear(line, heard),
                Ok(News::Closing) => closing = true,
                Err(_) => self.end(FromHead::Abort(self.no_show())),
            }
            if closing && self.nodes.get(&0).is_none_or(|own| !self.lines.contains_key(&own.line)) {
                return;
            }
        }
    }

    fn hear(&mut self, line: usize, heard: Result<ToHead, &'static str>) {
        if heard.is_err() {
            self.lines.remove(&line);
        }
        let Some((&number, node)) = self.nodes.iter_mut().find(|(_, node)| node.line == line)
        else {
            if let Ok(ToHead::Join(card)) = heard
                && let Err(refusal) = self.admit(line, card)
            {
                self.lines.remove(&line).inspect(|line| line.say(&FromHead::Abort(refusal)));
            }
            return;
        };
        let host = node.card.host.clone();
        match heard {
            // It may be started again, with better flags.
            Err(_) if self.store.is_none() => _ = self.nodes.remove(&number),
            Err(fate) => {
                let ranks = Vec::from_iter(node.ranks.clone());
                let cause = error!(
                    RankFailed,
                    "the launcher on host {host}, with {}, {fate}",
                    Ranks(&ranks)
                );
                self.end(FromHead::Abort(cause.blaming(ranks[0])));
            }
            Ok(ToHead::Quit(cause)) => self.end(FromHead::Abort(Error::new(
                cause.kind(),
                format_args!("on host {host}, {cause}"),
            ))),
            Ok(ToHead::Signal(signal)) => self.end(FromHead::Signal(signal, host)),
            Ok(ToHead::Alarm(cause)) if self.first_alarm.is_none() => {
                self.tell_all(&FromHead::Alarm(cause.clone()));
                self.first_alarm = Some(cause);
            }
            Ok(ToHead::Done(result)) => {
                node.result = Some(result);
                self.judge();
            }
            Ok(ToHead::Alarm(_) | ToHead::Join(_)) => {}
        }
    }

    fn admit(&mut self, line: usize, card: Card) -> Result<()> {
        for (flag, ours, theirs) in [
            ("nnodes", self.size, card.nodes),
            ("max-restarts", self.max_restarts, card.max_restarts),
        ] {
            ensure!(
                ours == theirs,
                "--{flag} is {theirs} here, but {ours} on the job's first host"
            );
        }
        let free = || (1..self.size).find(|number| !self.nodes.contains_key(number));
        let number = card.node.or_else(free).filter(|&number| number < self.size && card.ranks > 0);
        let number =
            number.ok_or_else(|| error!(Invalid, "the job has its {} hosts already", self.size))?;
        if let Some(Node { card: Card { host, .. }, .. }) = self.nodes.get(&number) {
            return Err(error!(
                Invalid,
                "host {host} is node {number} already; give each its own --node-rank"
            ));
        }
        self.nodes.insert(number, Node { line, card, ranks: 0..0, result: None });
        if self.nodes.len() == self.size {
            self.begin();
        }
        Ok(())
    }

    fn begin(&mut self) {
        if let Err(cause) = self.try_begin() {
            self.end(FromHead::Abort(cause));
        }
    }

    fn try_begin(&mut self) -> Result<()> {
        let mut world_size = 0_usize;
        for node in self.nodes.values_mut() {
            (node.ranks, node.result) =
                (world_size..world_size.saturating_add(node.card.ranks), None);
            world_size = node.ranks.end;
        }
        ensure!(world_size <= MAX_RANKS, "a job has at most {MAX_RANKS} ranks, not {world_size}");
        let token = self.token.in_effect();
        let store = self.store.insert(Server::bind(&self.host, 0, Reach::AnyHost, token)?);
        let port = store.address().port();
        for (&number, node) in &self.nodes {
            let attempt = Attempt {
                restarts: self.restarts,
                node: number,
                first_rank: node.ranks.start,
                world_size,
                first_host: world::host_name(),
                port: Some(port),
                token: self.token.clone(),
            };
            self.tell(node, &FromHead::Start(attempt));
        }
        Ok(())
    }

    /// The culprit's own launcher knows most, since it alone has seen how the process ended.
    fn judge(&mut self) {
        if self.over || self.nodes.values().any(|node| node.result.is_none()) {
            return;
        }
        let culprit = self.first_alarm.take().and_then(|alarm| alarm.rank());
        let failures =
            self.nodes.values().filter_map(|node| Some((node, node.result.clone()?.err()?)));
        let best = failures.min_by_key(|(node, cause)| {
            (culprit.is_none_or(|rank| !node.ranks.contains(&rank)), cause.rank() != culprit)
        });
        match best.map(|(_, cause)| cause) {
            Some(cause) if self.restarts < self.max_restarts => {
                self.tell_all(&FromHead::Verdict(Err(cause)));
                self.restarts += 1;
                self.begin();
            }
            cause => self.end(FromHead::Verdict(cause.map_or(Ok(()), Err))),
        }
    }

    fn no_show(&self) -> Error {
        let absent = Vec::from_iter((0..self.size).filter(|node| !self.nodes.contains_key(node)));
        let absent = numbered("node", &absent);
        error!(
            Timeout,
            "waited {:?} for the launcher on {absent} of {}, which must reach this host as {:?}",
            self.timeout,
            self.size,
            self.host
        )
    }

    fn end(&mut self, last_word: FromHead) {
        self.tell_all(&last_word);
        self.over = true;
    }

    fn tell_all(&self, message: &FromHead) {
        self.nodes.values().for_each(|node| self.tell(node, message));
    }

    fn tell(&self, node: &Node, message: &FromHead) {
        self.lines.get(&node.line).filter(|_| !self.over).inspect(|line| line.say(message));
    }
}
