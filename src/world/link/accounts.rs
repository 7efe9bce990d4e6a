//! A rank's side of the [ledgers](crate::world::ledger): what it has entered, and what is matched.

#![cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only NCCL needs ledgers"))]

use std::collections::HashMap;
use std::mem;
use std::time::Duration;

use super::Link;
use crate::error::Result;
use crate::net::frame;
use crate::world::ledger::{Entry, LedgerId};
use crate::world::wire::ToHub;

pub(super) type Accounts = HashMap<LedgerId, Account>;

/// Counts of this rank's calls on one group.
#[derive(Default)]
pub(super) struct Account {
    /// A group of one has nobody to differ from.
    alone: bool,
    unsent: Vec<Entry>,
    entered: u64,
    pub matched: u64,
    /// Those whose results have been taken.
    used: u64,
    /// What `used` was when the last step ended.
    used_by_last_step: u64,
}

/// A group's calls up to a certain one.
#[derive(Clone, Copy)]
pub(crate) struct Mark(LedgerId, u64);

impl Link {
    pub fn open_ledger(&self, id: LedgerId, name: &str, ranks: &[usize]) {
        let alone = ranks.len() == 1;
        self.news.lock().accounts.insert(id, Account { alone, ..Account::default() });
        if !alone {
            self.tell(&ToHub::OpenLedger(id, name.into(), ranks.into()));
        }
    }

    /// Notes a call, for the next [`flush`](Self::flush).
    pub fn enter(&self, id: LedgerId, entry: Entry) -> Mark {
        let mut news = self.news.lock();
        let account = news.accounts.entry(id).or_default();
        account.entered += 1;
        if account.alone {
            account.matched += 1
        } else {
            account.unsent.push(entry)
        }
        Mark(id, account.entered)
    }

    pub fn flush(&self) {
        // Held from before the entries are taken, so that two threads cannot reorder them.
        let Some(hub) = self.hub.get().map(|hub| hub.lock()) else { return };
        let mut news = self.news.lock();
        let unsent = news.accounts.iter_mut().filter(|(_, account)| !account.unsent.is_empty());
        let entries =
            Vec::from_iter(unsent.map(|(&id, account)| (id, mem::take(&mut account.unsent))));
        drop(news);
        if !entries.is_empty() {
            // `listen` reports a broken connection.
            let _ = frame::send(&*hub, &ToHub::Entries(entries));
        }
    }

    pub fn is_matched(&self, Mark(id, count): Mark) -> bool {
        self.news.lock().accounts[&id].matched >= count
    }

    /// Notes that the results of these calls are being used.
    pub fn rely_on(&self, Mark(id, count): Mark) {
        let mut news = self.news.lock();
        let account = news.accounts.entry(id).or_default();
        account.used = account.used.max(count);
    }

    /// Waits until all calls whose results were used are matched.
    pub fn confirm_used(&self) -> Result<()> {
        self.confirm(|account| account.used)
    }

    /// Waits until the calls of the step before this one are matched. They have had a whole step for
    /// that, so it costs nothing, and a difference still shows by the next step.
    pub fn end_step(&self) -> Result<()> {
        self.confirm(|account| mem::replace(&mut account.used_by_last_step, account.used))
    }

    fn confirm(&self, mut count: impl FnMut(&mut Account) -> u64) -> Result<()> {
        let mut news = self.news.lock();
        let marks =
            Vec::from_iter(news.accounts.iter_mut().map(|(&id, account)| Mark(id, count(account))));
        // The watchdog sends the entries, and fails the job at their deadline.
        self.changed.wait_while(&mut news, |news| {
            self.check().is_ok()
                && marks.iter().any(|&Mark(id, count)| news.accounts[&id].matched < count)
        });
        self.check()
    }

    /// Waits until all of `ranks` have said goodbye, and says whether they did.
    pub fn outlast(&self, ranks: &[usize], timeout: Duration) -> bool {
        let gone = |news: &super::News| {
            ranks.iter().all(|rank| *rank == self.rank || news.left.contains(rank))
        };
        self.wait(timeout, |news| gone(news) || news.hub_closed || self.check().is_err());
        self.check().is_ok() && gone(&self.news.lock())
    }
}
