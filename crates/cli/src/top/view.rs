//! What the user has chosen to see, and the rows that follow from it.

use std::cmp::Reverse;
use std::collections::HashMap;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::widgets::TableState;
use stackloom_analysis::cpu::{Cpu, FunctionTime, Grouping, TreeNode};
use stackloom_analysis::text::{count, duration};
use stackloom_analysis::{PathId, Profile};
use stackloom_model::{FunctionKind, Nanos, Tables, ThreadId};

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
    followed: Option<FunctionTime>,

    pub heading: [String; 2],
    pub span: Nanos,
    pub total: Nanos,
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
        self.followed = self.functions.get(row).or(self.functions.last()).cloned();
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
        let samples = profile.rows.iter().map(|row| row.samples).sum();
        self.heading = [
            format!("stackloom top  {}", trace.header.command),
            format!(
                "at {}{state}   {} {}: {} samples, {:.0}% CPU   {} events lost",
                duration(trace.duration()),
                if self.recent { "the last" } else { "all" },
                duration(span),
                count(samples),
                100.0 * profile.total_nanos() as f64 / span.max(1) as f64,
                count(trace.lost_events()),
            ),
        ];
        let frames = activity.frames().into_iter();
        self.frames =
            frames.map(|f| (tables[tables[f.thread].process].to_string(), f.times)).collect();
        self.threads = threads(&profile, tables);

        profile.rows.retain(|row| self.thread.is_none_or(|thread| thread == row.thread));
        let grouping = if self.shows_callers { Grouping::Tree } else { Grouping::Function };
        let Cpu { total_ns, mut functions, tree, .. } = Cpu::of(&profile, tables, grouping);
        let wanted = self.filter.to_lowercase();
        functions.retain(|f| {
            [&f.name, &*f.module, &f.file].iter().any(|text| text.to_lowercase().contains(&wanted))
        });
        match self.sort {
            Sort::Own => {}
            Sort::Total => functions.sort_by_key(|function| Reverse(function.times.total_ns)),
            Sort::Name => functions.sort_by(|a, b| a.name.cmp(&b.name)),
        }
        let followed = self.followed.as_ref();
        let row =
            functions.iter().position(|function| followed.is_some_and(|f| is_same(f, function)));
        self.cursor.select(row.or(Some(0)));
        let selected = functions.get(row.unwrap_or(0));
        self.callers = tree.zip(selected).map(|(tree, of)| callers(&tree, of)).unwrap_or_default();
        (self.functions, self.total, self.span) = (functions, total_ns, span);
    }
}

fn is_same(a: &FunctionTime, b: &FunctionTime) -> bool {
    (&a.name, &a.module, &a.file, a.first_line) == (&b.name, &b.module, &b.file, b.first_line)
}

/// The busiest first, each with the stack that it spent most in, named by its last Python frame.
fn threads(profile: &Profile, tables: &Tables) -> Vec<ThreadRow> {
    let mut costs: HashMap<ThreadId, (Nanos, (Nanos, PathId))> = HashMap::new();
    for row in &profile.rows {
        let (total, hottest) = costs.entry(row.thread).or_default();
        (*total, *hottest) = (total.saturating_add(row.nanos), (row.nanos, row.path).max(*hottest));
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

/// A native caller is followed by the nearest Python one. A recursion counts once, from outside.
fn callers(tree: &[TreeNode], of: &FunctionTime) -> Vec<(String, Nanos)> {
    let (mut above, mut costs) = (Vec::<&FunctionTime>::new(), HashMap::<String, Nanos>::new());
    for TreeNode { depth, function } in tree {
        above.truncate(*depth);
        if is_same(function, of) && !above.iter().any(|caller| is_same(caller, of)) {
            let python = above.iter().rev().find(|caller| caller.kind == FunctionKind::Python);
            let name = match (above.last(), python) {
                (None, _) => "[the thread's start]".into(),
                (Some(caller), Some(python)) if caller.kind != FunctionKind::Python => {
                    format!("{}, under {}", caller.name, python.name)
                }
                (Some(caller), _) => caller.name.to_string(),
            };
            let cost = costs.entry(name).or_default();
            *cost = cost.saturating_add(function.times.total_ns);
        }
        above.push(function);
    }
    let mut callers: Vec<_> = costs.into_iter().collect();
    callers.sort_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
    callers
}
