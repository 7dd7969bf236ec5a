use super::*;
use crate::random::random;

/// Whose token a slot holds, and from which position. The tokens of a prompt belong to all who have it.
type Owner = (Result<usize, u32>, usize);

/// A cache that remembers the owner of each slot.
#[derive(Default)]
struct Ledger {
    /// With the sequence that wrote them.
    keys: Vec<Option<(Owner, usize)>>,
    ids: Vec<Option<Owner>>,
    shared_reads: usize,
}

impl Ledger {
    /// Does what a device does in a pass, and checks all that is read.
    fn play(&mut self, pieces: &[Piece<'_>], requests: &[Request<'_>], pages: usize) {
        self.keys.resize(pages * PAGE_SIZE, None);
        self.ids.resize(pages * PAGE_SIZE, None);
        let owner = |piece: &Piece<'_>, position: usize| {
            let id = requests[piece.number].prompt.get(position);
            (id.map_or(Ok(piece.number), |&id| Err(id)), position)
        };
        for piece in pieces {
            for position in piece.positions.clone() {
                let (slot, own) = (piece.slot(position), owner(piece, position));
                assert!(piece.ids.is_some() || self.ids[slot] == Some(own));
                self.keys[slot] = Some((own, piece.number));
                self.ids[slot] = Some(own);
            }
        }
        for piece in pieces {
            for position in 0..piece.positions.end {
                let (slot, own) = (piece.slot(position), owner(piece, position));
                let (stored, writer) = self.keys[slot].unwrap();
                assert_eq!((stored, self.ids[slot]), (own, Some(own)));
                self.shared_reads += usize::from(writer != piece.number);
            }
        }
        for piece in pieces {
            if let Some(slot) = piece.next_slot() {
                self.ids[slot] = Some(owner(piece, piece.positions.end));
            }
        }
    }
}

#[test]
fn no_sequence_ever_reads_the_pages_of_another() {
    let (mut shared_reads, mut read_again) = (0, 0);
    for seed in 0..150 {
        println!("seed {seed}");
        let mut draws = 0..;
        let mut below = |limit: usize| random(seed, draws.next().unwrap()) as usize % limit;
        let prompts = Vec::from_iter((0..4).map(|id| vec![id; 1 + below(90)]));
        let request =
            |number| Request { number, prompt: &prompts[below(4)], most_tokens: 1 + below(170) };
        let requests = Vec::from_iter((0..12).map(request));
        let (rows, prompt_tokens, pages) = (1 + below(12), 1 + below(70), below(40));
        let limits = Limits {
            rows,
            prompt_tokens,
            prompt_keys: 90 + below(90),
            pages,
            is_coarse: false,
            shares_prompts: true,
        };
        let longest = requests.iter().map(|it| it.pages_for(it.most_tokens)).max().unwrap();
        let mut scheduler = Scheduler::new(requests.clone(), limits);
        let mut ledger = Ledger::default();
        let (mut drawn, mut stopped, mut under_way) = ([0; 12], [false; 12], Vec::new());
        let token = |number: usize, count: usize| (1000 * number + count) as u32;
        loop {
            let (pieces, reach) = scheduler.next_pass();
            if pieces.is_empty() {
                break;
            }
            let given: usize = pieces.iter().flat_map(|piece| piece.ids).map(<[u32]>::len).sum();
            assert!(pieces.len() <= rows && given <= prompt_tokens && reach <= pages.max(longest));
            ledger.play(&pieces, &requests, reach);
            let mut arrived = Vec::new();
            for &Piece { number, next, ref positions, .. } in &pieces {
                assert!(!stopped[number]);
                if let Next::Known(known) = next {
                    assert_eq!(known, token(number, positions.end - requests[number].prompt.len()));
                    read_again += 1;
                } else if let Next::Draw(count) = next {
                    assert_eq!(std::mem::replace(&mut drawn[number], count + 1), count);
                    arrived.push((number, count));
                }
            }
            // A GPU's tokens come back one pass late.
            if seed % 2 == 0 {
                std::mem::swap(&mut arrived, &mut under_way);
            }
            for (number, count) in arrived {
                stopped[number] |= below(150) == 0;
                if stopped[number] {
                    scheduler.stop(number);
                } else {
                    scheduler.note(number, token(number, count));
                }
            }
        }
        assert!(requests.iter().all(|it| stopped[it.number] || drawn[it.number] == it.most_tokens));
        assert_eq!(scheduler.pages.in_use(), 0);
        shared_reads += ledger.shared_reads;
    }
    assert!(shared_reads > 10_000 && read_again > 1000, "{shared_reads}, {read_again}");
}

/// The passes that nine prompts take, which end after `length(number)` tokens.
fn passes(rows: usize, most_tokens: usize, length: impl Fn(usize) -> usize) -> usize {
    let limits = Limits {
        rows,
        prompt_tokens: 80,
        prompt_keys: 80,
        pages: 50,
        is_coarse: false,
        shares_prompts: true,
    };
    let requests = (0..9).map(|number| Request { number, prompt: &[1], most_tokens });
    let mut scheduler = Scheduler::new(requests.collect(), limits);
    for count in 0.. {
        let drawn = Vec::from_iter(scheduler.next_pass().0.iter().map(|it| (it.number, it.next)));
        if drawn.is_empty() {
            return count;
        }
        for (number, next) in drawn {
            if next == Next::Draw(length(number) - 1) {
                scheduler.stop(number);
            }
        }
    }
    unreachable!()
}

#[test]
fn a_finished_sequence_makes_room_while_a_long_one_goes_on() {
    // Those of the long one, and one for each later prompt.
    assert_eq!(passes(2, 99, |number| if number == 0 { 50 } else { 5 }), 50 + 7);
}

#[test]
fn unused_room_for_tokens_keeps_no_sequence_waiting() {
    assert_eq!([40, 1 << 30].map(|most_tokens| passes(9, most_tokens, |_| 40)), [40, 40]);
}
