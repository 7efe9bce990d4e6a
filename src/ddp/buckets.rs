//! The gradients' memory, and its reductions.
//!
//! # The life of a bucket
//!
//! Backward writes into it, an all-reduce sums it in place, and the optimizer reads it. If another
//! backward comes before the step, the first rank adds to that sum and the others start afresh. So the
//! next sum counts it once, and accumulating needs no second buffer.
//!
//! A hook may round what it is given, and would round that growing sum each time. So with a hook the sum is
//! set aside in a second buffer, and is added to the hook's next result.
//!
//! Nothing but the library's own hooks writes a bucket's padding, so it stays zero.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::hook::{self, CommHook, Reduction};
use super::layout::BucketLayout;
use super::packing::Packer;
use super::times::{Stamps, Timeline};
use crate::comm::{ModelTag, Pending};
use crate::device::{Buffer, DType, Stamp, kernels};
use crate::error::{Error, Result, ensure, error};
use crate::model::{GradientMemory, Link, Param, Progress};

pub(super) struct Buckets {
    layout: Arc<BucketLayout>,
    pub hook: Option<Box<dyn CommHook>>,
    /// `None` for one that is being reduced.
    memory: Vec<Option<Arc<Mutex<Buffer>>>>,
    /// Whether `memory` holds sums over all ranks, and not this rank's own gradients.
    pub holds_sums: bool,
    /// Empty until a step with a hook reduces a second time.
    earlier_sums: Vec<Buffer>,
    has_earlier_sums: bool,
    packer: Packer,
    /// Those that are being reduced, in order.
    flights: Vec<Flight>,
    /// When the backward began that launched them.
    start: Option<Stamp>,
    pub last: Option<Timeline>,
}

struct Flight {
    reduction: Reduction,
    /// The elements that the hook was given.
    len: usize,
    /// The bucket's memory, if the hook has a packed copy of it.
    padded: Option<Buffer>,
    ready: Stamp,
    launched: Stamp,
    reduced: Pending<Option<Stamp>>,
}

impl Buckets {
    pub fn new(layout: &Arc<BucketLayout>) -> Result<Self> {
        let share = |buffer| Some(Arc::new(Mutex::new(buffer)));
        Ok(Self {
            layout: Arc::clone(layout),
            hook: None,
            memory: layout.allocate()?.into_iter().map(share).collect(),
            holds_sums: false,
            earlier_sums: Vec::new(),
            has_earlier_sums: false,
            packer: Packer::new(layout),
            flights: Vec::new(),
            start: None,
            last: None,
        })
    }

    /// Gets the memory ready for a backward pass, whose gradients add to any that are there.
    pub fn prepare_for_round(&mut self, progress: &mut Progress) -> Result<()> {
        self.collect()?;
        if !self.holds_sums {
            return Ok(());
        }
        if self.hook.is_some() {
            if self.earlier_sums.is_empty() {
                self.earlier_sums = self.layout.allocate()?;
            }
            for (bucket, earlier) in self.earlier_sums.iter_mut().enumerate() {
                std::mem::swap(unshared(&mut self.memory, bucket)?, earlier);
            }
            self.has_earlier_sums = true;
        } else if self.layout.group.rank() == 0 && progress.link.as_ref().is_none_or(Link::is_first)
        {
            progress.flags.set_all_written();
        }
        self.holds_sums = false;
        Ok(())
    }

    /// Its bucket must not have been launched in the current round.
    pub fn lend(&mut self, param: &Param) -> Result<GradientMemory> {
        let (bucket, range) = self.layout.place_of(param);
        let memory = self.memory[bucket].as_ref().and_then(Mutex::try_lock_arc);
        Ok((memory.ok_or_else(|| still_lent(bucket))?, range))
    }

    /// How many have been launched since the last [`collect`](Self::collect).
    pub fn launched(&self) -> usize {
        self.flights.len()
    }

    /// Starts reducing the next bucket, with zeros wherever nobody wrote. The stamps say when its backward pass
    /// began, and when the bucket was ready.
    pub fn launch_next(
        &mut self,
        [start, ready]: [Stamp; 2],
        tag: ModelTag,
        progress: &mut Progress,
    ) -> Result<()> {
        let (layout, bucket) = (&*self.layout, self.flights.len());
        let memory = self.memory[bucket].take_if(|memory| Arc::strong_count(memory) == 1);
        let mut memory =
            memory.and_then(Arc::into_inner).ok_or_else(|| still_lent(bucket))?.into_inner();
        let launch = || {
            for param in layout.params_in(bucket) {
                if !progress.flags.take_written(param) {
                    kernels::zero(memory.view_mut().slice(layout.place_of(param).1)?)?;
                }
            }
            let planned = &layout.plan.buckets()[bucket];
            let has_padding = memory.len() * DType::F32.size() > planned.bytes();
            let (gradients, padded) = match &self.hook {
                Some(hook) if has_padding && !hook.takes_padding() => {
                    (self.packer.pack(planned, &memory)?, Some(memory))
                }
                _ => (memory, None),
            };
            let (len, launched) = (gradients.len(), Stamp::now(layout.group.device())?);
            let (link, dtype) = (progress.link.clone(), layout.sharding.settings.reduce_dtype);
            let pass_on = move |sum| match link {
                Some(link) => link.start_sum(sum, format!("bucket {bucket}"), tag, dtype),
                None => sum,
            };
            let reduction = match &mut self.hook {
                // Only a hook knows when its sum is there, so the link then overlaps nothing.
                Some(hook) => {
                    let Reduction(finish) = hook.start(&layout.group, planned, gradients)?;
                    Reduction::new(move || pass_on(Pending::ready(finish()?)).wait())
                }
                None => {
                    pass_on(hook::start_sum(&layout.group, planned, gradients, Some(tag))).into()
                }
            };
            // The group keeps its order, so this runs when all that the hook has started has ended.
            let reduced = layout.group.start(Pending::ready(None), |channel, end| {
                channel.stamp().map(|stamp| *end = Some(stamp))
            });
            Ok(Flight { reduction, len, padded, ready, launched, reduced })
        };
        let flight = launch().map_err(|cause| layout.lose(bucket, cause))?;
        self.flights.push(flight);
        self.start = Some(start);
        Ok(())
    }

    /// Waits for the buckets that have been launched.
    pub fn collect(&mut self) -> Result<()> {
        let (layout, Some(start)) = (&*self.layout, self.start.take()) else { return Ok(()) };
        let (device, mut buckets) = (layout.group.device(), Vec::with_capacity(self.flights.len()));
        for (flight, planned) in self.flights.drain(..).zip(layout.plan.buckets()) {
            let Flight { reduction, len, padded, ready, launched, reduced } = flight;
            let finish = || {
                let before = Stamp::now(device)?;
                let (sum, reduced) =
                    ((reduction.0)()?, reduced.wait()?.expect("the group has set it"));
                ensure!(
                    (sum.device(), sum.dtype(), sum.len()) == (device, planned.dtype(), len),
                    "its hook returned {sum:?}, which is not like the buffer that it was given"
                );
                let mut sum = match padded {
                    Some(padded) => self.packer.unpack(planned, sum, padded)?,
                    None => sum,
                };
                if self.has_earlier_sums {
                    kernels::add(sum.view_mut(), self.earlier_sums[planned.number()].view())?;
                }
                Ok((sum, Stamps { ready, launched, reduced, wait: [before, Stamp::now(device)?] }))
            };
            let finished = layout.sharding.waits.count(finish);
            let (sum, stamps) = finished.map_err(|cause| layout.lose(planned.number(), cause))?;
            self.memory[planned.number()] = Some(Arc::new(Mutex::new(sum)));
            buckets.push(stamps);
        }
        (self.holds_sums, self.has_earlier_sums) = (true, false);
        self.last = Some(Timeline { start, buckets });
        Ok(())
    }

    /// A unit's bucket and its gradient's place there, if the buckets have been reduced and collected.
    pub fn sum_of(&mut self, unit: usize) -> Result<Option<(&mut Buffer, Range<usize>)>> {
        if !self.holds_sums {
            return Ok(None);
        }
        let (bucket, range) = self.layout.place_of_unit(unit);
        Ok(Some((unshared(&mut self.memory, bucket)?, range)))
    }

    /// Makes all sums count as leftovers.
    pub fn discard(&mut self) -> Result<()> {
        self.collect()?;
        (self.holds_sums, self.has_earlier_sums) = (false, false);
        Ok(())
    }
}

fn unshared(memory: &mut [Option<Arc<Mutex<Buffer>>>], bucket: usize) -> Result<&mut Buffer> {
    let buffer = memory[bucket].as_mut().and_then(Arc::get_mut);
    buffer.map(Mutex::get_mut).ok_or_else(|| still_lent(bucket))
}

fn still_lent(bucket: usize) -> Error {
    error!(Invalid, "a gradient of bucket {bucket} is still lent; drop it first")
}
