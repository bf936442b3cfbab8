//! What the user has chosen to see, and the rows that follow from it.

use std::cmp::Reverse;
use std::collections::HashMap;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::widgets::TableState;
use stackloom_analysis::call_tree::CallTree;
use stackloom_analysis::cpu::{FunctionTime, Rows};
use stackloom_analysis::text::{count, duration};
use stackloom_analysis::{FunctionKey, FunctionKeys, PathId, Profile, ProfileTree, Unit};
use stackloom_model::{FrameId, FunctionKind, Nanos, Tables, ThreadId};

use super::activity::Activity;

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Quit,
    Interrupted,
    Ended,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Sort {
    #[default]
    Own,
    Total,
    Name,
}

pub struct ThreadRow {
    pub id: ThreadId,
    pub tid: u32,
    pub name: String,
    pub nanos: Nanos,
    pub hottest: String,
}

#[derive(Default)]
pub struct View {
    recent: bool,
    /// A copy of the activity at the moment of the pause.
    paused: Option<Activity>,
    pub sort: Sort,
    pub filter: String,
    pub is_typing: bool,
    pub thread: Option<ThreadId>,
    pub shows_callers: bool,
    pub cursor: TableState,
    /// The function under the cursor, which the cursor follows as the rows change places.
    followed: Option<FunctionKey>,
    /// By row of `functions`.
    keys: Vec<FunctionKey>,

    pub heading: [String; 2],
    /// Those of `report`, over all that has been read.
    pub findings: Vec<String>,
    pub span: Nanos,
    pub total: u64,
    pub unit: Unit,
    pub threads: Vec<ThreadRow>,
    pub functions: Vec<FunctionTime>,
    pub callers: Vec<(String, Nanos)>,
    /// Each swap chain's process and frame times.
    pub frames: Vec<(String, Vec<Nanos>)>,
}

impl View {
    pub fn new(recent: bool) -> Self {
        Self { recent, cursor: TableState::new().with_selected(0), ..Self::default() }
    }

    pub fn press(&mut self, key: KeyEvent, activity: &mut Activity) -> Option<Exit> {
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                return Some(Exit::Interrupted);
            }
            KeyCode::Up => self.step(-1),
            KeyCode::Down => self.step(1),
            KeyCode::PageUp => self.step(-20),
            KeyCode::PageDown => self.step(20),
            KeyCode::Home => self.step(isize::MIN),
            KeyCode::End => self.step(isize::MAX),
            KeyCode::Esc => {
                self.filter.clear();
                (self.is_typing, self.shows_callers, self.thread) = (false, false, None);
            }
            KeyCode::Enter if self.is_typing => self.is_typing = false,
            KeyCode::Backspace if self.is_typing => _ = self.filter.pop(),
            KeyCode::Char(character) if self.is_typing => self.filter.push(character),
            KeyCode::Char('q') => return Some(Exit::Quit),
            KeyCode::Char('k') => self.step(-1),
            KeyCode::Char('j') => self.step(1),
            KeyCode::Char('/') => self.is_typing = true,
            KeyCode::Enter | KeyCode::Char('c') => {
                self.shows_callers ^= true;
                self.step(0);
            }
            KeyCode::Char('s') => {
                self.sort = match self.sort {
                    Sort::Own => Sort::Total,
                    Sort::Total => Sort::Name,
                    Sort::Name => Sort::Own,
                };
                self.followed = None;
                self.cursor.select_first();
            }
            KeyCode::Tab | KeyCode::Char('t') => {
                let place = self.threads.iter().position(|row| Some(row.id) == self.thread);
                self.thread =
                    self.threads.get(place.map_or(0, |place| place + 1)).map(|row| row.id);
            }
            KeyCode::Char('w') => self.recent ^= true,
            KeyCode::Char('r') => activity.reset(),
            KeyCode::Char(' ') => self.paused = self.paused.is_none().then(|| activity.clone()),
            _ => {}
        }
        None
    }

    fn step(&mut self, rows: isize) {
        let row = self.cursor.selected().unwrap_or(0).saturating_add_signed(rows);
        self.followed = self.keys.get(row).or(self.keys.last()).copied();
    }

    pub fn refresh(&mut self, latest: &Activity) {
        let activity = self.paused.as_ref().unwrap_or(latest);
        let (trace, tables) = (&activity.trace, &activity.trace.tables);
        let (mut profile, span) = activity.profile(self.recent);
        let state = match (&self.paused, latest.has_ended) {
            (Some(_), _) => ", paused",
            (None, true) => ", ended",
            (None, false) => "",
        };
        let total = profile.total();
        self.heading = [
            format!("stackloom top  {}", trace.header.command),
            format!(
                "at {}{state}   {} {}: {} samples, {:.0}% CPU   {} events lost",
                duration(trace.duration()),
                if self.recent { "the last" } else { "all" },
                duration(span),
                count(total.samples),
                100.0 * total.amount as f64 / span.max(1) as f64,
                count(trace.lost_events()),
            ),
        ];
        let findings = activity.report.latest().into_iter().flat_map(|report| &report.findings);
        self.findings = findings.map(|finding| finding.text.clone()).collect();
        let frames = activity.frames().into_iter();
        self.frames =
            frames.map(|f| (tables[tables[f.thread].process].to_string(), f.times)).collect();
        self.threads = threads(&profile, tables);

        profile.rows.retain(|row| self.thread.is_none_or(|thread| thread == row.thread));
        let tree = ProfileTree::by_function(&profile, tables);
        let rows = Rows::new(&profile, trace);
        let keys = FunctionKeys::new(tables);
        let row = |(frame, cost)| (keys.of(tables, frame), rows.function(frame, cost));
        let mut functions: Vec<_> = tree.rows().into_iter().map(row).collect();
        let wanted = self.filter.to_lowercase();
        functions.retain(|(_, f)| {
            [&f.name, &*f.module, &f.file].iter().any(|text| text.to_lowercase().contains(&wanted))
        });
        match self.sort {
            Sort::Own => {}
            Sort::Total => functions.sort_by_key(|(_, function)| Reverse(function.times.total())),
            Sort::Name => functions.sort_by(|a, b| a.1.name.cmp(&b.1.name)),
        }
        (self.keys, self.functions) = functions.into_iter().unzip();
        let row = self.keys.iter().position(|&key| Some(key) == self.followed).unwrap_or(0);
        self.cursor.select(Some(row));
        let selected = self.keys.get(row).filter(|_| self.shows_callers);
        self.callers = selected.map(|&of| callers(&tree, tables, of)).unwrap_or_default();
        self.total = profile.total().amount;
        self.unit = profile.unit;
        self.span = span;
    }
}

/// The busiest first, each with the stack that it spent most in, named by its last Python frame.
fn threads(profile: &Profile, tables: &Tables) -> Vec<ThreadRow> {
    let mut costs: HashMap<ThreadId, (Nanos, (Nanos, PathId))> = HashMap::new();
    for row in &profile.rows {
        let (total, hottest) = costs.entry(row.thread).or_default();
        *total = total.saturating_add(row.cost.amount);
        *hottest = (row.cost.amount, row.path).max(*hottest);
    }
    let rows = costs.into_iter().map(|(id, (nanos, (_, path)))| {
        let (thread, frames) = (tables[id], || profile.paths.frames(path));
        let python = frames().find(|&frame| tables.function_of(frame).kind == FunctionKind::Python);
        let hottest = python.or(frames().next()).map(|frame| tables.frame_text(frame));
        let name = format!("{}: {}", tables[thread.process], tables[thread.name]);
        ThreadRow { id, tid: thread.tid, name, nanos, hottest: hottest.unwrap_or_default() }
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_key(|row| (Reverse(row.nanos), row.id));
    rows
}

/// A native caller is followed by the nearest Python one.
fn callers(profile: &ProfileTree, tables: &Tables, of: FunctionKey) -> Vec<(String, u64)> {
    let keys = FunctionKeys::new(tables);
    let python = profile.innermost_python(tables);
    let totals = profile.tree.totals_by(&profile.costs, |node| {
        let caller = profile.tree.caller(node);
        let is_wanted = keys.of(tables, profile.frame(node)) == of;
        is_wanted
            .then(|| (caller != CallTree::ROOT).then(|| (profile.frame(caller), python[caller])))
    });
    let name = |frame: FrameId| &tables[tables.function_of(frame).name];
    let describe = |caller| match caller {
        None => "[the thread's start]".into(),
        Some((caller, python)) if python == caller || python == FrameId::NONE => {
            name(caller).to_string()
        }
        Some((caller, python)) => format!("{}, under {}", name(caller), name(python)),
    };
    let mut callers: Vec<_> =
        totals.into_iter().map(|(caller, cost)| (describe(caller), cost.amount)).collect();
    callers.sort_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
    callers
}
