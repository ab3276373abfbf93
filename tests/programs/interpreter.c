// build: gcc -O2 $SRC -o $OUT
// why: a tree-walking interpreter runs a recursive function: few functions, many call sites, and a stack deeper than a small snapshot
enum kind { NUMBER, ARGUMENT, ADD, SUBTRACT, IF_SMALL, CALL };
struct node { enum kind kind; long value; const struct node *left, *right; };

static const struct node fibonacci, argument = {ARGUMENT}, one = {NUMBER, 1}, two = {NUMBER, 2},
    less_one = {SUBTRACT, 0, &argument, &one}, less_two = {SUBTRACT, 0, &argument, &two},
    first = {CALL, 0, &fibonacci, &less_one}, second = {CALL, 0, &fibonacci, &less_two},
    sum = {ADD, 0, &first, &second}, fibonacci = {IF_SMALL, 2, &argument, &sum};

__attribute__((noinline)) long evaluate(const struct node *node, long n) {
    volatile long scratch[24];
    for (int i = 0; i < 4; i++) scratch[i] = 0;
    switch (node->kind) {
    case NUMBER: return node->value;
    case ARGUMENT: return n;
    case ADD: return evaluate(node->left, n) + evaluate(node->right, n);
    case SUBTRACT: return evaluate(node->left, n) - evaluate(node->right, n);
    case IF_SMALL: return evaluate(n < node->value ? node->left : node->right, n) + scratch[0];
    default: return evaluate(node->left, evaluate(node->right, n)) + scratch[1];
    }
}

int main(int argc, char **argv) { return evaluate(&fibonacci, 9 + argc) != 55; }
