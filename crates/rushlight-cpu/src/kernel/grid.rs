//! How a kernel is cut into tasks and tiles. The cut follows from its shape alone, so sums have
//! the same order on any number of threads.

use std::ops::Range;

use rushlight_ir::kernel::Kernel;

use super::code::Level;

/// The elements that an operation covers at once: a dozen registers then fit the L1 cache.
const TILE: usize = 512;

/// Rows up to this length stay whole, so that their values live on from one pass to the next.
const WHOLE_ROW: usize = 1024;

const TASK_ELEMENTS: usize = 16384;

/// With fewer rows than this, long ones are shared among tasks even if they are reduced.
const FEW_ROWS: usize = 32;

/// The most tasks that share a reduced row.
const MOST_SEGMENTS: usize = 1024;

#[derive(Clone, Copy)]
pub struct Grid {
    pub rows: usize,
    pub cols: usize,
    /// Above 1 only if tiles have whole rows, so a tile's elements are always consecutive.
    pub tile_rows: usize,
    pub tile_cols: usize,
    pub task_rows: usize,
    pub task_cols: usize,
}

impl Grid {
    pub fn of(kernel: &Kernel) -> Grid {
        let Kernel { rows, cols, .. } = *kernel;
        let tile_cols = if cols <= WHOLE_ROW { cols } else { TILE };
        let tile_rows = (TILE / cols).clamp(1, rows);
        let (task_rows, task_cols) = match (kernel.rows_per_block, kernel.reduces_rows()) {
            (Some(block), true) => (block, cols),
            (Some(block), false) => (block, WHOLE_ROW),
            (None, false) if cols > TASK_ELEMENTS => (1, TASK_ELEMENTS),
            (None, true) if cols > TASK_ELEMENTS && rows < FEW_ROWS => {
                (1, cols.div_ceil(MOST_SEGMENTS).next_multiple_of(TASK_ELEMENTS))
            }
            (None, _) => (TASK_ELEMENTS.div_ceil(cols).next_multiple_of(tile_rows), cols),
        };
        let tile_rows = tile_rows.min(task_rows);
        Grid { rows, cols, tile_rows, tile_cols, task_rows, task_cols: task_cols.min(cols) }
    }

    /// How many tasks share a row.
    pub fn segments(&self) -> usize {
        self.cols.div_ceil(self.task_cols)
    }

    pub fn blocks(&self) -> usize {
        self.rows.div_ceil(self.task_rows)
    }

    /// The rows and the columns of a task.
    pub fn task(&self, task: usize) -> (Range<usize>, Range<usize>) {
        // Tasks are numbered over `[blocks, segments]`.
        let row = task / self.segments() * self.task_rows;
        let col = task % self.segments() * self.task_cols;
        (row..self.rows.min(row + self.task_rows), col..self.cols.min(col + self.task_cols))
    }

    /// The most values in a register of this level.
    pub fn capacity(&self, level: Level) -> usize {
        match level {
            Level::Kernel => 1,
            Level::Row => self.tile_rows,
            Level::Element => self.tile_rows * self.tile_cols,
        }
    }

    /// How many running sums a task keeps for each column sum.
    pub fn accumulators(&self) -> usize {
        self.tile_rows * self.task_cols
    }
}
