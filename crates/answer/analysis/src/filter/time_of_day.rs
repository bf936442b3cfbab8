//! A time as a log line gives it, and where that lies in a trace.

use std::str::FromStr;

use chrono::{DateTime, FixedOffset, Local, NaiveDate, NaiveTime, TimeZone};
use stackloom_model::Header;

/// Without a zone it is this machine's local time, and without a date the nearest to the trace's
/// start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeOfDay {
    date: Option<NaiveDate>,
    time: NaiveTime,
    zone: Option<FixedOffset>,
}

impl FromStr for TimeOfDay {
    type Err = &'static str;

    /// Takes `14:03`, `14:03:07.25` or `14:03:07,250`, with any date before it and zone after it.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const WRONG: &str =
            "give a time of day as 14:03:07.25, 14:03:07Z or 2026-05-01T14:03:07+02:00";
        let text = text.trim().replace(',', ".");
        let (date, rest) = match NaiveDate::parse_and_remainder(&text, "%Y-%m-%d") {
            Ok((date, rest)) => (Some(date), rest.trim_start_matches(['T', ' '])),
            Err(_) => (None, &*text),
        };
        let (time, zone) = NaiveTime::parse_and_remainder(rest, "%H:%M:%S%.f")
            .or_else(|_| NaiveTime::parse_and_remainder(rest, "%H:%M"))
            .or(Err(WRONG))?;
        let zone = match zone.trim() {
            "" => None,
            "Z" | "UTC" => FixedOffset::east_opt(0),
            offset => Some(offset.parse().or(Err(WRONG))?),
        };
        Ok(Self { date, time, zone })
    }
}

impl TimeOfDay {
    /// Nanoseconds after the trace's start. `None` if the trace does not say when that was.
    pub fn since_start(self, header: &Header) -> Option<i64> {
        let start = start_of(header)?;
        match self.zone {
            Some(zone) => self.since(start.with_timezone(&zone)),
            None => self.since(start),
        }
    }

    fn since<Zone: TimeZone>(self, start: DateTime<Zone>) -> Option<i64> {
        let day = start.date_naive();
        let days = match self.date {
            Some(date) => [Some(date), None, None],
            None => [day.pred_opt(), Some(day), day.succ_opt()],
        };
        // When the clocks go back, an hour comes twice.
        let moments = days.into_iter().flatten().flat_map(|day| {
            let moment = start.timezone().from_local_datetime(&day.and_time(self.time));
            [moment.clone().earliest(), moment.latest()]
        });
        let offsets =
            moments.flatten().filter_map(|moment| (moment - start.clone()).num_nanoseconds());
        offsets.min_by_key(|offset| offset.unsigned_abs())
    }
}

/// In local time.
pub(super) fn start_of(header: &Header) -> Option<DateTime<Local>> {
    Some(Local.timestamp_nanos(header.clock.wall?.try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_lies_on_the_nearest_day_in_its_own_zone() {
        let mut header = Header::default();
        // 2001-09-09 23:59:50 UTC.
        header.clock.wall = Some(1_000_079_990 * 1_000_000_000);
        let millis =
            |text: &str| Some(text.parse::<TimeOfDay>().ok()?.since_start(&header)? / 1_000_000);
        assert_eq!(millis("23:59:52,250Z"), Some(2_250));
        assert_eq!(millis("00:00Z"), Some(10_000));
        assert_eq!(millis("01:59:49+02:00"), Some(-1_000));
        assert_eq!(millis("2001-09-10 23:59:50 UTC"), Some(86_400_000));
        assert_eq!(["25:00", "12:00 noon", "2001-09-10"].map(millis), [None; 3]);
    }
}
