//! How a fused kernel's rows and columns are dealt out to threads.

use rushlight_ir::kernel::{Instr, Kernel, StoreKind};

use super::Gpu;
use super::addressing::{WIDEST_ACCESS, access_bytes, is_streamed, streamed_loads};

const WARP: usize = 32;
/// The usual size of a block.
const THREADS: usize = 256;
/// The most threads that share a row. Larger blocks leave each thread too few registers.
const LARGEST_TEAM: usize = 512;
/// The barriers that a block has besides the one for all of its threads.
const TEAM_BARRIERS: usize = 15;
/// The size of a block that runs alone on its multiprocessor with about 100 registers a thread.
const TWO_WAY_THREADS: usize = 640;

/// A team of threads takes a row, and each thread `slots` vectors of `lanes` columns at a time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    pub lanes: usize,
    pub slots: usize,
    /// A power of two or a multiple of the warp size.
    pub team: usize,
    /// The teams in a block.
    pub teams: usize,
    /// Whether a team loops over its row in each pass, instead of holding it in registers.
    pub long_rows: bool,
    /// The blocks that must fit on a multiprocessor together, which caps the registers. At 0 the
    /// compiler weighs the two itself.
    pub resident_blocks: usize,
    /// How many rounds of the loop over a block's rows are unrolled.
    pub row_unroll: usize,
}

impl Geometry {
    pub fn choose(kernel: &Kernel, gpu: &Gpu) -> Geometry {
        let base = Geometry {
            lanes: lanes(kernel),
            slots: 1,
            team: THREADS,
            teams: 1,
            long_rows: false,
            resident_blocks: 0,
            row_unroll: 1,
        };
        match (kernel.reduces_rows(), kernel.rows_per_block) {
            (false, None) => base.flat(kernel, gpu),
            (false, Some(rows)) => base.column_sums(kernel, rows.min(kernel.rows), gpu),
            (true, None) => base.row_reductions(kernel, gpu),
            (true, Some(rows)) => base.two_way(kernel, rows.min(kernel.rows)),
        }
    }

    pub fn threads(&self) -> usize {
        self.team * self.teams
    }

    pub fn vectors(&self, kernel: &Kernel) -> usize {
        kernel.cols.div_ceil(self.lanes)
    }

    /// The blocks that lie side by side in a row.
    pub fn tiles(&self, kernel: &Kernel) -> usize {
        if self.long_rows { 1 } else { self.vectors(kernel).div_ceil(self.team * self.slots) }
    }

    pub fn block_rows(&self, kernel: &Kernel) -> usize {
        kernel.rows_per_block.map_or(self.teams, |rows| rows.min(kernel.rows))
    }

    pub fn blocks(&self, kernel: &Kernel) -> usize {
        kernel.rows.div_ceil(self.block_rows(kernel)) * self.tiles(kernel)
    }

    fn flat(self, kernel: &Kernel, gpu: &Gpu) -> Geometry {
        let team = team_for(self.vectors(kernel)).clamp(WARP, THREADS);
        // Drawing weights has no load to wait for, and each slot would repeat its long code.
        let draws = kernel.body.iter().any(|(_, instr)| matches!(instr, Instr::Random { .. }));
        if draws && streamed_loads(kernel).next().is_none() {
            return Geometry { team, ..self };
        }
        let slots = self.slots_to_load(kernel, WIDEST_ACCESS).min(self.spare_slots(kernel, gpu));
        Geometry { team, slots, ..self }
    }

    fn column_sums(self, kernel: &Kernel, block_rows: usize, gpu: &Gpu) -> Geometry {
        let teams_that_have_rows = block_rows.next_power_of_two();
        let vectors = self.vectors(kernel).next_power_of_two();
        let with = |team: usize, threads: usize| {
            let team = team.min(vectors);
            let teams = (threads / team).min(teams_that_have_rows).max(WARP.div_ceil(team));
            Geometry { team, teams, row_unroll: 4, ..self }
        };
        let wide = with((THREADS / teams_that_have_rows).max(WARP), THREADS);
        // With few blocks, narrow tiles make more of them and more teams shorten each one.
        if wide.blocks(kernel) < gpu.multiprocessors { with(8, LARGEST_TEAM) } else { wide }
    }

    fn row_reductions(self, kernel: &Kernel, gpu: &Gpu) -> Geometry {
        let most_slots = (16 / self.lanes).min(8);
        let vectors = self.vectors(kernel);
        if vectors > LARGEST_TEAM * most_slots {
            let slots = self.slots_to_load(kernel, 4 * WIDEST_ACCESS);
            return Geometry {
                team: LARGEST_TEAM,
                slots,
                long_rows: true,
                resident_blocks: 2,
                ..self
            };
        }
        let slots =
            most_slots.min(self.spare_slots(kernel, gpu)).max(vectors.div_ceil(LARGEST_TEAM));
        let held = self.holding_row(kernel, slots);
        Geometry { teams: if held.team > WARP { 1 } else { 128 / held.team }, ..held }
    }

    /// The column sums take registers too, and the few blocks must be large to fill the GPU.
    fn two_way(self, kernel: &Kernel, block_rows: usize) -> Geometry {
        // Whole warps take a row, so fewer slots may leave fewer threads idle.
        let [more, fewer] =
            [8, 4].map(|columns| self.holding_row(kernel, (columns / self.lanes).max(1)));
        let wastes_less = fewer.team * fewer.slots < more.team * more.slots;
        let held = if wastes_less && 2 * fewer.team <= TWO_WAY_THREADS { fewer } else { more };
        let most = if held.team > WARP { TEAM_BARRIERS } else { usize::MAX };
        let teams = (TWO_WAY_THREADS / held.team).min(block_rows).clamp(1, most);
        let teams = teams.next_multiple_of(WARP.div_ceil(held.team));
        Geometry { teams, resident_blocks: 1, ..held }
    }

    /// The smallest team that holds a row in at most `slots` vectors a thread and reads whole
    /// cache lines.
    fn holding_row(self, kernel: &Kernel, slots: usize) -> Geometry {
        let vectors = self.vectors(kernel);
        let team = team_for(vectors.div_ceil(slots).max(vectors.min(8)));
        Geometry { team, slots: vectors.div_ceil(team), ..self }
    }

    /// The vectors with which a thread has `bytes` on their way from memory, to hide its latency.
    fn slots_to_load(&self, kernel: &Kernel, bytes: usize) -> usize {
        let sizes =
            streamed_loads(kernel).map(|(_, operand)| kernel.operands[operand].dtype.size());
        (bytes / (sizes.sum::<usize>() * self.lanes).max(1)).clamp(1, 4)
    }

    /// The most vectors per thread that still leave enough threads to fill the GPU.
    fn spare_slots(&self, kernel: &Kernel, gpu: &Gpu) -> usize {
        (kernel.rows * self.vectors(kernel) / (gpu.multiprocessors * 1024)).max(1)
    }
}

/// The smallest team of at least `threads`.
fn team_for(threads: usize) -> usize {
    if threads < WARP { threads.next_power_of_two() } else { threads.next_multiple_of(WARP) }
}

/// The most lanes with which some streamed operand moves in one instruction and none needs two,
/// which would leave gaps between the addresses of neighbouring threads.
fn lanes(kernel: &Kernel) -> usize {
    let stored = kernel.stores.iter().filter(|store| store.kind == StoreKind::Element);
    let gathered = kernel.body.iter().filter_map(|(_, instr)| match *instr {
        Instr::Gather { operand, .. } if is_streamed(kernel, operand) => Some(operand),
        _ => None,
    });
    let streamed: Vec<_> = (streamed_loads(kernel).map(|(_, operand)| operand))
        .chain(gathered)
        .chain(stored.map(|store| store.operand))
        .map(|operand| &kernel.operands[operand])
        .collect();
    let suits = |&lanes: &usize| {
        lanes <= kernel.cols
            && streamed.iter().all(|operand| lanes * operand.dtype.size() <= WIDEST_ACCESS)
            && (streamed.iter()).any(|operand| {
                access_bytes(operand, lanes, 0) == Some(lanes * operand.dtype.size())
            })
    };
    [8, 4, 2].into_iter().find(suits).unwrap_or(1)
}
