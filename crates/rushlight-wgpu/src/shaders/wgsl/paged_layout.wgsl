// What one part of the keys leaves for a query: the weighted sum of its values, and then a quad
// with its greatest score and the total of its weights. A part without keys may leave no sum.
const SOFTMAX = 4u * $QUADSu;
const PART = SOFTMAX + 4u;
