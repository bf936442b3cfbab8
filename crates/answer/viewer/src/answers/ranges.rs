//! Requests, outbound calls, marks and frames by name: their figures, a histogram, and a list of single ones.

use std::cmp::Reverse;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use stackloom_analysis::Durations;
use stackloom_analysis::marks::value_text;
use stackloom_model::{Fields, Nanos, is_statement};

use super::SpanAddress;
use crate::index::Index;
use crate::lanes::LaneKind;
use crate::tracks::{FIRST_REQUEST, Group, GroupKey, Member, MemberState};

const MOST_GROUPS: usize = 500;
const MOST_ROWS: usize = 100;
const MEMBERS_AT_ONCE: usize = 4096;
const BUCKETS: usize = 30;

/// In the order in which the page shows them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
enum Heading {
    Requests,
    #[serde(rename = "Outbound calls")]
    Outbound,
    Frames,
    Marks,
    #[serde(rename = "Statements served")]
    Statements,
}

/// Its figures are those of `report`: an unfinished range counts only as the longest.
#[derive(Serialize, JsonSchema)]
pub struct RangeGroup {
    pub key: GroupKey,
    heading: Heading,
    name: String,
    /// Of outbound calls.
    peer: Option<String>,
    count: usize,
    total: Nanos,
    p50: Nanos,
    p99: Nanos,
    /// The length of the longest, and where it is.
    nanos: Nanos,
    pub place: SpanAddress,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RangeOrder {
    Longest,
    First,
}

#[derive(Serialize, JsonSchema)]
pub struct RangesAnswer {
    name: String,
    count: usize,
    /// Of the ranges that ended. Each bucket is longer than the last by one factor.
    pub histogram: Vec<Bucket>,
    pub rows: Vec<RangeRow>,
}

#[derive(Serialize, JsonSchema)]
pub struct Bucket {
    from: Nanos,
    to: Nanos,
    count: usize,
    pub longest: Option<SpanAddress>,
}

#[derive(Serialize, JsonSchema)]
pub struct RangeRow {
    pub place: SpanAddress,
    nanos: Nanos,
    /// What tells it from the others: its fields, its number or its thread.
    description: String,
    unfinished: bool,
}

fn ended(group: &Group) -> impl Iterator<Item = &Member> {
    group.members.iter().filter(|member| member.state == MemberState::Ended)
}

impl Index {
    /// With how many more there are.
    pub(super) fn range_groups(&self) -> (Vec<RangeGroup>, usize) {
        let mut groups = Vec::from_iter(self.tracks.groups.iter().filter_map(|(&key, group)| {
            let longest = group.members.iter().min_by_key(|member| Reverse(member.duration))?;
            let durations: Durations = ended(group).map(|member| member.duration).collect();
            let is_counted = |member: &&Member| member.state != MemberState::Unfinished;
            Some(RangeGroup {
                key,
                heading: self.heading(key, group),
                name: self.group_name(key, group),
                peer: self.tracks.peer(key).map(|peer| self.trace.tables[peer].to_string()),
                count: group.members.iter().filter(is_counted).count(),
                total: durations.total,
                p50: durations.percentile(50),
                p99: durations.percentile(99),
                nanos: longest.duration,
                place: self.address(group, longest),
            })
        }));
        groups.sort_by_key(|group| Reverse(group.nanos));
        let more = groups.drain(groups.len().min(MOST_GROUPS)..).len();
        groups.sort_by_key(|group| group.heading);
        (groups, more)
    }

    fn heading(&self, key: GroupKey, group: &Group) -> Heading {
        match group.lane {
            LaneKind::Frames => Heading::Frames,
            LaneKind::Outbound => Heading::Outbound,
            _ if key < FIRST_REQUEST => Heading::Marks,
            _ if is_statement(&self.trace.tables[group.name]) => Heading::Statements,
            _ => Heading::Requests,
        }
    }

    fn group_name(&self, key: GroupKey, group: &Group) -> String {
        let tables = &self.trace.tables;
        if group.lane == LaneKind::Outbound && group.name.is_none() {
            return "[unread protocol]".into();
        }
        if group.lane != LaneKind::Frames {
            return tables[group.name].to_string();
        }
        let process = &tables[tables[self.tracks.all[&key].thread].process];
        format!("{} of {process}", self.swapchain_name(key).to_lowercase())
    }

    fn address(&self, group: &Group, member: &Member) -> SpanAddress {
        let lane = (group.lane, member.level as usize);
        SpanAddress { track: member.track, lane, start: self.trace.since_start(member.start) }
    }

    pub(crate) fn ranges(&self, key: GroupKey, order: RangeOrder) -> Result<RangesAnswer> {
        let group =
            self.tracks.groups.get(&key).context("The trace has no ranges of that name.")?;
        let rank = |member: &&Member| match order {
            RangeOrder::Longest => (Reverse(member.duration), member.start),
            RangeOrder::First => (Reverse(0), member.start),
        };
        let mut listed = Vec::new();
        for members in group.members.chunks(MEMBERS_AT_ONCE) {
            listed.extend(members);
            if listed.len() > MOST_ROWS {
                listed.select_nth_unstable_by_key(MOST_ROWS, rank);
                listed.truncate(MOST_ROWS);
            }
        }
        listed.sort_by_key(rank);
        let descriptions = self.describe(group, &listed);
        let rows = listed.into_iter().zip(descriptions).map(|(member, description)| RangeRow {
            place: self.address(group, member),
            nanos: member.duration,
            description,
            unfinished: member.state == MemberState::Unfinished,
        });
        Ok(RangesAnswer {
            name: self.group_name(key, group),
            count: group.members.len(),
            histogram: self.histogram(group),
            rows: rows.collect(),
        })
    }

    fn describe(&self, group: &Group, members: &[&Member]) -> Vec<String> {
        if group.lane == LaneKind::Frames {
            let number = |member: &&Member| {
                let piece = self.lane(member.track, (group.lane, 0))?.after(member.start)?;
                Some(format!("frame {}", self.tracks.frame(member.track, piece)?.span.number))
            };
            return members.iter().map(|member| number(member).unwrap_or_default()).collect();
        }
        if group.lane == LaneKind::Outbound {
            let line = |member: &&Member| {
                let lane = self.lane(member.track, (group.lane, member.level as usize))?;
                let site = self.tracks.call_sites[lane.after(member.start)?.value as usize];
                Some(self.own_line(site.stack))
            };
            return members.iter().map(|member| line(member).unwrap_or_default()).collect();
        }
        let keys = members.iter().map(|member| (member.track, member.start, member.duration));
        let mut fields: FxHashMap<_, _> = keys.clone().map(|key| (key, String::new())).collect();
        for (range, given, _) in self.history.ranges(&self.trace) {
            let track = self.trace.tables[range.thread].tid.into();
            if range.name == group.name
                && let Some(words) = fields.get_mut(&(track, range.start, range.duration()))
            {
                let pairs = Fields::tagged(given)
                    .map(|(name, value)| format!("{name}={}", value_text(&value)));
                *words = Vec::from_iter(pairs).join(" ");
            }
        }
        let describe = |key| match fields[&key].as_str() {
            "" => self.thread_of(key.0).thread.to_string(),
            words => words.into(),
        };
        keys.map(describe).collect()
    }

    fn histogram(&self, group: &Group) -> Vec<Bucket> {
        let durations = || ended(group).map(|member| member.duration.max(1));
        let Some((least, most)) = durations().min().zip(durations().max()) else {
            return Vec::new();
        };
        let count = if least == most { 1 } else { BUCKETS };
        let step = (most as f64 / least as f64).ln() / count as f64;
        let edge = |index: usize| match index {
            _ if index == count => most,
            _ => (least as f64 * (step * index as f64).exp()) as Nanos,
        };
        let starts: Vec<_> = (0..count).map(edge).collect();
        let mut buckets = vec![(0, None::<&Member>); count];
        for member in ended(group) {
            let index = starts.partition_point(|&start| start <= member.duration).saturating_sub(1);
            let (count, longest) = &mut buckets[index];
            *count += 1;
            if longest.is_none_or(|longest| member.duration > longest.duration) {
                *longest = Some(member);
            }
        }
        let buckets = buckets.into_iter().enumerate().map(|(index, (count, longest))| Bucket {
            from: edge(index),
            to: edge(index + 1),
            count,
            longest: longest.map(|member| self.address(group, member)),
        });
        buckets.collect()
    }
}
